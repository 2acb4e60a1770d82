// The faults of one device, on that device's clock.
#pragma once

#include <cuda.h>

#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "prefetch/model/use.h"
#include "tracer/cupti/gpu_tracer.h"

namespace forefetch::managed {

// CUPTI serves the whole process, so what one device's learner collects for another is kept for it.
// Blocks while CUPTI flushes. Thread-safe.
std::vector<tracer::DemandAccess> CollectAccesses(CUdevice device);

// The tracer counts the process's launches; the planner counts one device's. Not thread-safe.
class LaunchClock {
 public:
  void Note(tracer::LaunchIndex index, Tick tick);
  std::optional<Tick> TickOf(tracer::LaunchIndex index) const;

 private:
  std::deque<std::pair<tracer::LaunchIndex, Tick>> launches_;  // Sorted, and only the latest.
};

}  // namespace forefetch::managed
