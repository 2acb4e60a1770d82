// The small profile that `plan -o` writes: allocations, tensors and one repetition of the loop.
#pragma once

#include <string>

#include "tools/planning/scenario.h"

namespace forefetch {

// The schedule itself is not stored: a run plans the loop again, for the memory that it has.
absl::Status WriteCompactProfile(const Scenario& scenario, const Plan& plan, Bytes budget,
                                 const std::string& path);

}  // namespace forefetch
