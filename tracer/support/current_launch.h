// The launch that this thread is handing to the driver. See LaunchScope.
#pragma once

#include "tracer/events/events.h"

namespace forefetch::tracer::internal {

inline thread_local LaunchIndex current_launch = kNoLaunch;

}  // namespace forefetch::tracer::internal
