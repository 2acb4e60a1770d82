#include "tools/common/files.h"

#include <cerrno>
#include <cstdint>

#include "absl/strings/str_cat.h"
#include "base/units.h"
#include "tracer/format/profile_path.h"

namespace forefetch {

ProgressLine::~ProgressLine() {
  if (terminal_ && shown_ > 0) std::fputs("\033[K", stderr);
}

void ProgressLine::operator()(std::uint64_t done, std::uint64_t total) {
  const std::uint64_t percent = RoundDown(done * 100 / total, terminal_ ? 1 : 25);
  if (total < MiB(32) || percent == shown_) return;
  shown_ = percent;
  std::fprintf(stderr, "%s %s: %d%%%s", doing_, path_.c_str(), static_cast<int>(percent),
               terminal_ ? "\r" : "\n");
}

absl::StatusOr<tracer::ReadSummary> ReadWithProgress(tracer::ProfileReader& reader,
                                                     const char* doing,
                                                     tracer::ProfileReader::Visitor visit) {
  ProgressLine progress(doing, reader.path());
  return reader.Read(visit, std::ref(progress));
}

absl::Status WouldOverwriteProfile(const std::string& path) {
  return absl::AlreadyExistsError(
      absl::StrCat(path, " is a profile, and would be overwritten; name another output file"));
}

absl::Status WriteOutput(const std::string& path,
                         absl::FunctionRef<absl::Status(std::FILE*)> write) {
  const bool to_stdout = path.empty() || path == "-";
  const auto failure = [&] {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot write ", to_stdout ? "stdout" : path));
  };
  if (!to_stdout && tracer::IsProfile(path)) return WouldOverwriteProfile(path);
  std::FILE* file = to_stdout ? stdout : std::fopen(path.c_str(), "we");
  if (file == nullptr) return failure();
  absl::Status status = write(file);
  if (std::fflush(file) != 0 || std::ferror(file) != 0) status.Update(failure());
  if (!to_stdout && std::fclose(file) != 0) status.Update(failure());
  return status;
}

absl::Status WriteOutput(const std::string& path, std::string_view text) {
  return WriteOutput(path, [text](std::FILE* file) {
    Put(file, text);
    return absl::OkStatus();
  });
}

}  // namespace forefetch
