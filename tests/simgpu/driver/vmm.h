// Virtual memory management: reservations, physical handles and the mappings between them.
#pragma once

#include "tests/simgpu/driver/memory.h"

namespace simgpu {

// The reservation that holds `address`, or null.
const Pages* FindReservation(CUdeviceptr address);

// Lets the CPU follow a mapping's own address. Until then it is only an entry in a table, which
// keeps remapping cheap.
void ExposeMapping(Region& region);

// New physical memory holds poison. That is written just before a chunk's first access, so that
// memory which is never used takes none of the host's.
void PoisonUntouched(Physical& physical, std::size_t offset, std::size_t size);

}  // namespace simgpu
