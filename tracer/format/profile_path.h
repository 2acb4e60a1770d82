// Gives each process a profile file of its own.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"

namespace forefetch::tracer {

struct ClaimedFile {
  int descriptor;  // An empty file, locked until it is closed.
  std::string path;
};

// Takes `path` if it is absent or empty. A profile there from another process that did no work
// first gets that process's pid added to its name. One that is this process's own, or older than
// `run_start_ns` (see RunStart()), is renamed to PATH.old, unless that is something other than a
// profile. Any other is left alone, and the new name gets this pid: "train.profile" becomes
// "train.4120.profile". A file at `path` that is not a profile is an error.
absl::StatusOr<ClaimedFile> ClaimProfilePath(const std::string& path, std::int64_t run_start_ns);

// The error that ClaimProfilePath would give, found without changing anything.
absl::Status CheckProfilePath(const std::string& path);

// Whether the file begins as a profile does, be it newer or damaged.
bool IsProfile(const std::string& path);

}  // namespace forefetch::tracer
