// A piece of physical memory, on the device or pinned on the host.
#pragma once

#include <cuda.h>

#include <vector>

#include "base/units.h"

namespace forefetch::pinned {

inline constexpr Bytes kGranule = MiB(2);

struct Chunk {
  CUmemGenericAllocationHandle handle;
  CUdeviceptr alias;  // Always mapped, and known only to the engine, which copies through it.
  Bytes size;
  bool on_host;
  bool registered = false;  // It has no handle, so it holds copies and cannot back a segment.
};
using Backing = std::vector<Chunk>;

}  // namespace forefetch::pinned
