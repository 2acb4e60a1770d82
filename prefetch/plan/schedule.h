// Turns a choice of gaps into round trips.
#pragma once

#include <vector>

#include "prefetch/model/plan.h"
#include "prefetch/plan/gap_choice.h"

namespace forefetch {

// Starts each fetch as early as there is room for it, in order of need.
std::vector<Plan::Absence> Schedule(const Timeline& timeline, GapChoice chosen,
                                    std::int64_t capacity);

}  // namespace forefetch
