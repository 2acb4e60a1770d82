#include <sys/stat.h>

#include <limits>
#include <set>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "tools/common/command.h"
#include "tools/common/files.h"
#include "tools/report/report_tables.h"
#include "tracer/format/process_metadata.h"

namespace forefetch {
namespace {

class ReportCommand final : public Command {
 public:
  Usage Describe() override {
    const auto parse_top = [this](const std::string& text) {
      if (text == "all") {
        top_ = std::numeric_limits<std::size_t>::max();
      } else if (!absl::SimpleAtoi(text, &top_) || top_ == 0) {
        return absl::InvalidArgumentError(
            absl::StrCat("'", text, "' is not a number of rows, or all"));
      }
      return absl::OkStatus();
    };
    return {.name = "report",
            .summary = "Show a profile's faults, kernels and traffic",
            .footer = "Example: forefetch report train.profile --html train.html",
            .arguments = {
                {"FILE", "", "Profiles to read. Several, such as a job's ranks, are merged.",
                 &paths_, true},
                {"--json", "", "Print every row as JSON. What was not recorded is null.", &json_},
                {"--html", "PAGE", "Write one self-contained page, with charts.", &html_},
                {"--top", "N|all", "Rows in each table; 10 by default.", parse_top}}};
  }

  absl::StatusOr<int> Run() override {
    Analysis analysis;
    std::set<std::pair<dev_t, ino_t>> seen;
    for (const std::string& path : paths_) {
      struct stat file{};
      if (stat(path.c_str(), &file) == 0 && !seen.emplace(file.st_dev, file.st_ino).second)
        continue;
      if (absl::Status status = analysis.Add(path); !status.ok()) return status;
    }
    const Report report = MakeReport(analysis);
    absl::Status status;
    if (!html_.empty()) {
      status = WriteOutput(html_, RenderHtml(analysis, report, top_));
      if (status.ok() && html_ != "-") Inform("wrote %s; open it in a browser", html_.c_str());
    }
    if (json_) {
      status.Update(WriteOutput("-", RenderJson(analysis, report)));
    } else if (html_.empty()) {
      const std::string file = tracer::ShellQuote(paths_.front());
      status =
          WriteOutput("-", absl::StrCat(RenderText(report, top_), "\nNext: forefetch report ", file,
                                        " --html report.html, or forefetch export ", file, "\n"));
    }
    if (!status.ok()) return status;
    return 0;
  }

 private:
  std::vector<std::string> paths_;
  std::string html_;
  bool json_ = false;
  std::size_t top_ = 10;
};

}  // namespace

std::unique_ptr<Command> MakeReportCommand() { return std::make_unique<ReportCommand>(); }

}  // namespace forefetch
