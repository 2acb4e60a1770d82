// What would pack in a recorded run.
#pragma once

#include <vector>

#include "prefetch/recorded/recorded_run.h"

namespace forefetch {

// The units that the run's samples cover, by the latest sample of each range. They may have been
// cut for another budget, or not at all.
Packables SampledPackables(const RecordedDevice& device, std::vector<tracer::Sample> samples,
                           const Granularity& granularity);

// Every unit, as if it never changed and packed to that share of its size.
Packables AssumedPackables(const RecordedDevice& device, double share,
                           const Granularity& granularity);

}  // namespace forefetch
