// Predicts how long a cycle takes under a plan.
#pragma once

#include <span>

#include "prefetch/model/plan.h"

namespace forefetch {

// Nanoseconds for each launch of the cycle when nothing has to move.
struct Timing {
  std::span<const double> gpu;
  std::span<const double> host;  // The program's own time before the launch. May be empty.
  // How many launches back is one that the program waits for first; 0 for none. May be empty.
  std::span<const Tick> waits_for{};
};

// Plays the absences against a host thread, a GPU and one copy engine for each direction, and
// returns the steady nanoseconds a cycle. `staging` is the room in which packed units arrive.
double PredictCycleNs(std::span<const Plan::Absence> absences, const Timing& timing,
                      const Costs& costs, Bytes staging = 0);

}  // namespace forefetch
