// What `forefetch doctor` finds out.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/units.h"
#include "tools/common/process.h"

namespace forefetch {

// A sentence for each variable that would slow forefetch down, bypass it or keep CUPTI from it.
std::vector<std::string> FindObstacles(const Environment& environment);

// The rest need a current context.

struct LinkRates {
  double to_gpu;  // Bytes a second, from pinned memory.
  double to_host;
};
absl::StatusOr<LinkRates> MeasureLink();

// Loads CUPTI and turns kernel records on and off. Returns the library's path.
absl::StatusOr<std::string> CheckCupti();

#if FOREFETCH_MANAGED
// Provokes faults on a few MiB of managed memory and sees their records, then prefetches and sees
// none. Returns the number of faults provoked.
absl::StatusOr<std::uint64_t> TestManagedMemory(int device);
#endif

}  // namespace forefetch
