// The main loop of a recorded run.
#pragma once

#include <optional>

#include "prefetch/recorded/recorded_run.h"

namespace forefetch {

struct RecordedCycle {
  Cycle cycle;
  Tick start = 0;  // Where this repetition lies in the device's history.
  FarTimes far_times;
};

// Looks for a cycle at several points of the run, and takes the period that most of them agree on.
std::optional<RecordedCycle> MainCycle(const RecordedDevice& device, bool is_compact_plan);

}  // namespace forefetch
