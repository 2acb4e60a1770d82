// JAX makes a pool by creating memory, reserving addresses and mapping the one at the other. A
// region stands in for all three, with its address for a handle. Each of these gives nothing unless
// the call is about such a pool.
#pragma once

#include <cuda.h>

#include <optional>

#include "shim/runtime/device.h"

namespace forefetch::lent_pools {

std::optional<CUresult> Create(Device& device, Bytes size, CUmemGenericAllocationHandle& handle);
std::optional<CUresult> Map(CUdeviceptr address, CUmemGenericAllocationHandle handle);
std::optional<CUresult> Release(CUmemGenericAllocationHandle handle);
bool StartsAt(CUdeviceptr address);

}  // namespace forefetch::lent_pools
