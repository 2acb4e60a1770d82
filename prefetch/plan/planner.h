// Turns a cycle into a plan. A pure function of its arguments.
#pragma once

#include "prefetch/plan/price.h"

namespace forefetch {

// Units that `far_times` shows to be read sparsely go far first. The rest of the overflow streams:
// several choices of gaps and of slack are tried, and the cost model picks among those that move
// little more than the least, or no more than the link carries while the timed kernels run.
// If the link still holds the cycle back, packable units are packed.
Plan MakePlan(Cycle cycle, Bytes capacity, const Costs& costs, const FarTimes& far_times = {},
              const Incumbents& incumbents = {}, const Packables& packables = {});

// The baseline: everything is fetched ahead of each use that follows a long wait.
Plan PlanInOrder(Cycle cycle, Bytes capacity);

}  // namespace forefetch
