// Tells how far pointers reach in a region whose allocator reports nothing.
#pragma once

#include <cuda.h>

#include <cstddef>

#include "shim/cuda/kernel.h"
#include "shim/memory/range.h"

namespace forefetch {

// Thread-safe.
class ExtentGuide {
 public:
  // Where a pointer was found.
  struct Argument {
    const Kernel& kernel;
    const Launch& launch;
    std::size_t word;
    bool stray;  // It looks like the half of a pointer beside a small integer.
  };
  struct Reach {
    Range sure;
    Range doubtful{};
  };

  virtual ~ExtentGuide() = default;

  // With no `argument`, the address is kept for uses that are never seen. The region has been
  // carved by the time that an answer is less than all of it.
  virtual Reach Follow(CUdeviceptr address, const Argument* argument) = 0;
  // A copy or a memset is about to use it.
  virtual void NoteUse(Range /*range*/) {}
  // A copy from the host has filled it.
  virtual void NoteUpload(Range /*range*/) {}
};

}  // namespace forefetch
