// Turns a cycle into a plan. A pure function of its arguments.
#pragma once

#include "absl/container/flat_hash_set.h"
#include "prefetch/model/plan.h"

namespace forefetch {

// Where units are now. Every change is a transfer, so a plan keeps to this where that costs little.
struct Incumbents {
  absl::flat_hash_set<UnitId> streamed;
  absl::flat_hash_set<UnitId> far;
  double laps = 1;  // The cycle has run so many, and is taken to run a few times as many more.
};

// Units that `far_times` shows to be read sparsely go far first. The rest of the overflow streams:
// several choices of gaps and of slack are tried, and the cost model picks among those that move
// little more than the least, or no more than the link carries while the timed kernels run.
Plan MakePlan(Cycle cycle, Bytes capacity, const Costs& costs, const FarTimes& far_times = {},
              const Incumbents& incumbents = {});

// The baseline: everything is fetched ahead of each use that follows a long wait.
Plan PlanInOrder(Cycle cycle, Bytes capacity);

}  // namespace forefetch
