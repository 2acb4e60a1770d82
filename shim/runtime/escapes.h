// Finding pointer tables in uploads. The other escapes are declared in runtime.h.
#pragma once

#include "shim/runtime/process.h"
#include "shim/runtime/runtime.h"

namespace forefetch::runtime {

// An address that is copied to the device can be followed there at any time, so what it names is
// kept for good. The upload may also be a tensor. Call it only once the driver has accepted the
// copy.
CUresult ExamineUpload(Process& process, const Transfer& transfer, CUstream stream);
// The same for the pinned host memory at an address that a kernel is given.
CUresult EscapeHostTable(Process& process, CUdeviceptr address, CUstream stream);

}  // namespace forefetch::runtime
