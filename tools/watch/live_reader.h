// Reads the counters that another process publishes.
#pragma once

#include "absl/status/statusor.h"
#include "tracer/live/live_stats.h"

namespace forefetch {

// Fails with kNotFound when there is no such process or it has ended, and with kUnavailable when it
// is not publishing, or not yet.
absl::StatusOr<tracer::LiveStats> ReadLiveStats(int pid);

// Whether the process has loaded forefetch, and so will publish once it starts CUDA.
bool HasLibrary(int pid);

}  // namespace forefetch
