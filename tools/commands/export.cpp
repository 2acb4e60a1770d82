#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "tools/common/command.h"
#include "tools/common/files.h"
#include "tools/common/names.h"
#include "tools/export/export_rows.h"

namespace forefetch {
namespace {

class ExportCommand final : public Command {
 public:
  Usage Describe() override {
    const auto parse_format = [this](const std::string& text) {
      const std::string format = absl::AsciiStrToLower(text);
      perfetto_ = format == "perfetto";
      if (perfetto_ || format == "csv") return absl::OkStatus();
      return absl::InvalidArgumentError(absl::StrCat("'", text, "' is not csv or perfetto"));
    };
    return {.name = "export",
            .summary = "Write a profile's events as CSV, or as a trace for Perfetto",
            .footer = "Example: forefetch export --format csv train.profile | grep gpu_fault",
            .arguments = {{"FILE", "", "The profile to read.", &path_, true},
                          {"--format", "csv|perfetto",
                           "A row an event, which is the default, or a JSON trace.", parse_format},
                          {"-o,--output", "FILE", "Where to write; stdout by default.", &output_}}};
  }

  absl::StatusOr<int> Run() override {
    const absl::StatusOr<ProfileIndex> index = ProfileIndex::Build(path_);
    if (!index.ok()) return index.status();
    // Otherwise an absence of rows would read as an absence of events.
    for (const auto source : {tracer::Source::kGpuTimes, tracer::Source::kFaults}) {
      const tracer::SourceCoverage& coverage = index->summary().Of(source);
      const bool none_expected =
          source == tracer::Source::kFaults && index->metadata().engine == "pinned";
      if (coverage.recorded || coverage.reason.empty() || none_expected) continue;
      Warn("%s were not recorded: %s", NameOf(source), Printable(coverage.reason).c_str());
    }
    absl::Status status = WriteOutput(output_, [&](std::FILE* file) {
      return perfetto_ ? ExportPerfetto(*index, file) : ExportCsv(*index, file);
    });
    if (!status.ok()) return status;
    if (!output_.empty() && output_ != "-") {
      Inform("wrote %s%s", output_.c_str(), perfetto_ ? "; open it at ui.perfetto.dev" : "");
    }
    return 0;
  }

 private:
  std::string path_;
  std::string output_;
  bool perfetto_ = false;
};

}  // namespace

std::unique_ptr<Command> MakeExportCommand() { return std::make_unique<ExportCommand>(); }

}  // namespace forefetch
