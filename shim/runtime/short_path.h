// For a kernel that names only small buffers, under pressure: most of a decoder's launches. It
// needs no lease, so unless something falls due at it, it is only counted.
#pragma once

#include <optional>

#include "shim/runtime/process.h"

namespace forefetch::runtime {

// Makes the driver's call, or gives nothing if the launch needs a Submission.
std::optional<CUresult> TakeShortPath(Process& process, const Launch& launch, DriverCall call);

}  // namespace forefetch::runtime
