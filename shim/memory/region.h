// What the program allocated.
#pragma once

#include <cuda.h>

#include "prefetch/model/identity.h"
#include "shim/memory/range.h"
#include "tracer/events/events.h"

namespace forefetch {

// Addresses within one region. They may come to lie in another, but the id is never used again, so
// a span that outlives its region names nothing.
struct Span {
  tracer::AllocationId region = tracer::kNoAllocation;
  Range range;
};

struct Region {
  tracer::AllocationId id = tracer::kNoAllocation;
  Identity identity;  // Holds the size that the program asked for.
  CUdeviceptr address = 0;

  Bytes size() const { return identity.size; }
  Range range() const { return {address, size()}; }
  Span span() const { return {id, range()}; }
};

}  // namespace forefetch
