// Starting from an earlier run's profile.
#pragma once

#include <optional>
#include <string>

#include "base/platform.h"
#include "prefetch/recorded/recorded_run.h"

namespace forefetch {

class Device;

// Nothing, and a warning, if the file cannot be read or is another program's.
std::optional<RecordedRun> LoadProfile(const std::string& path_pattern, EngineKind engine,
                                       const Granularity& granularity);

// Plans the profile's main loop for this device and this run's budget.
void WarmStart(const RecordedRun& run, Device& device);

}  // namespace forefetch
