// What a schedule is worth, for choosing among several.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "prefetch/model/plan.h"
#include "prefetch/plan/timeline.h"

namespace forefetch {

// In nanoseconds if the kernels have been timed. Otherwise only comparisons mean anything.
struct Price {
  double lap = std::numeric_limits<double>::infinity();
  double change = 0;  // Paid once, to take the schedule up.
};

// Where units are now. Every change is a transfer, so a plan keeps to this where that costs little.
struct Incumbents {
  absl::flat_hash_set<UnitId> streamed;
  absl::flat_hash_set<UnitId> far;
  double laps = 1;  // The cycle has run so many, and is taken to run as many again.
  absl::flat_hash_map<UnitId, Form> forms{};  // Of those that are not raw.

  Form FormOf(UnitId unit) const {
    const auto it = forms.find(unit);
    return it != forms.end() ? it->second : Form::kRaw;
  }
  double Total(const Price& price) const { return price.lap + (price.change / laps); }
  std::int64_t LapsUntilItPays(const Price& faster, const Price& chosen) const {
    return std::lround(std::max((faster.change - chosen.change) / (chosen.lap - faster.lap), laps));
  }
};

// The bytes that cross the link in a lap.
double TrafficOf(std::span<const Plan::Absence> absences);

// `least` is the traffic of the leanest choice.
Price PriceOf(const Timeline& timeline, std::span<const Plan::Absence> absences, Bytes least,
              const Costs& costs, const Incumbents& incumbents);
// For a timed cycle, at about the pace at which the program has been seen to launch. Packing trades
// the link's time for the GPU's and the host's, so it matters which of them is the limit.
Price PacedPriceOf(const Timeline& timeline, std::span<const Plan::Absence> absences, Bytes staging,
                   const Costs& costs, const Incumbents& incumbents);

}  // namespace forefetch
