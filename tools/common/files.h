// Reading a profile with progress shown, and writing what is made from it.
#pragma once

#include <unistd.h>

#include <cstdio>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tracer/format/profile_reader.h"

namespace forefetch {

// Shows the progress through a large file on stderr, as "`doing` PATH: 40%".
class ProgressLine {
 public:
  ProgressLine(const char* doing, std::string path) : doing_(doing), path_(std::move(path)) {}
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  void operator()(std::uint64_t done, std::uint64_t total);

 private:
  const char* doing_;
  const std::string path_;
  const bool terminal_ = isatty(STDERR_FILENO) != 0;
  std::uint64_t shown_ = 0;
};

// One pass, with a ProgressLine.
absl::StatusOr<tracer::ReadSummary> ReadWithProgress(tracer::ProfileReader& reader,
                                                     const char* doing,
                                                     tracer::ProfileReader::Visitor visit);

// The error for an output file that holds a recording.
absl::Status WouldOverwriteProfile(const std::string& path);

// Has `write` fill the file at `path`, or stdout if that is empty or "-". Refuses to replace a
// profile, and reports a failed write.
absl::Status WriteOutput(const std::string& path,
                         absl::FunctionRef<absl::Status(std::FILE*)> write);
absl::Status WriteOutput(const std::string& path, std::string_view text);

inline void Put(std::FILE* file, std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), file);
}

}  // namespace forefetch
