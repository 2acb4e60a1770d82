// Output files that several processes of one run may have been told to write.
#pragma once

#include <unistd.h>

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace forefetch {

// The name to try for `path` on the given attempt: "out.json", "out.PID.json", "out.PID-2.json"...
// Processes in different containers, or on different machines, can share an id.
std::string AlternativePath(std::string path, int attempt, pid_t pid = getpid());

struct OutputFile {
  int descriptor;  // The caller's to close.
  std::string path;
};

// Opens ExpandPath(pattern), empty. A file from an earlier run is replaced. One that another
// process of this run has open or has written is left alone, and "out.json" becomes "out.PID.json".
absl::StatusOr<OutputFile> OpenOutput(std::string_view pattern);

// Marks a file, once written, as one that any other process of this run may replace.
void YieldOutput(const OutputFile& file);

}  // namespace forefetch
