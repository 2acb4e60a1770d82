// What a schedule is worth, for choosing among several.
#pragma once

#include <limits>
#include <span>

#include "prefetch/model/plan.h"
#include "prefetch/plan/timeline.h"

namespace forefetch {

// Where units are now. Every change is a transfer, so a plan keeps to this where that costs little.
struct Incumbents {
  absl::flat_hash_set<UnitId> streamed;
  absl::flat_hash_set<UnitId> far;
  double laps = 1;  // The cycle has run so many, and is taken to run as many again.
};

// In nanoseconds if the kernels have been timed. Otherwise only comparisons mean anything.
struct Price {
  double lap = std::numeric_limits<double>::infinity();
  double change = 0;  // Paid once, to take the schedule up.
};

// `least` is the traffic of the leanest choice.
Price PriceOf(const Timeline& timeline, std::span<const Plan::Absence> absences, Bytes least,
              const Costs& costs, const Incumbents& incumbents);

}  // namespace forefetch
