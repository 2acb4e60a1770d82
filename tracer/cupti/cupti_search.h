// Finds CUPTI at run time.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace forefetch::tracer {

struct CuptiLibrary {
  void* handle;  // From dlopen; never closed.
  std::string path;
};

// The names to give dlopen, best first: for each CUDA major version that may be in use, the
// library path, the folders beside the loaded CUDA runtime, the toolkit, and Python's wheels.
std::vector<std::string> CuptiCandidates();

// The copy already in the process, or else the first candidate that loads. Calls nothing in it.
absl::StatusOr<CuptiLibrary> OpenCupti();

}  // namespace forefetch::tracer
