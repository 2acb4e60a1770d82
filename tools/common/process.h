// Starting other programs.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace forefetch {

using Environment = std::map<std::string, std::string>;

Environment CurrentEnvironment();
// Puts `entry` at the front of a colon-separated list such as LD_PRELOAD.
void PrependToList(Environment& environment, const std::string& name, const std::string& entry);

struct Process {
  std::vector<std::string> command;  // The first word is looked up in PATH.
  Environment environment;
};

// Becomes the program, so that its signals and exit status are simply this process's. Returns only
// on failure, after saying why, with the status that a shell would give: 126 or 127.
int Exec(const Process& process);

struct Output {
  bool succeeded;
  std::string out;
  std::string err;
};
// Runs the program to its end, keeping what it prints. It does not outlive this process.
absl::StatusOr<Output> Capture(const Process& process);

// The file at `relative` in the tree that holds this executable, such as "lib/libforefetch.so".
absl::StatusOr<std::string> InstalledFile(const std::string& relative);

}  // namespace forefetch
