// Managed memory in large blocks, so that a steady loop makes no driver allocation and a model's
// weights lie end to end.
#pragma once

#include <cuda.h>

#include <optional>
#include <vector>

#include "base/options.h"
#include "shim/memory/arena.h"

namespace forefetch::managed {

// Not thread-safe. Blocks are left to their context to free.
class ManagedPool {
 public:
  ManagedPool(CUdevice device, const Options& options) : device_(device), options_(options) {}

  // What an allocation takes. Large ones take whole pages, which is how the driver evicts, and
  // come from other blocks than small ones.
  static Bytes Footprint(Bytes size);

  std::optional<CUdeviceptr> Allocate(Bytes footprint);
  void Free(Range range);
  // Returns the spare block too, which `Free` keeps for the next allocation.
  void ReleaseSpare() { Release(large_, 0); }
  bool SetContiguous(Bytes bytes);
  bool StartsBlock(CUdeviceptr address) const { return large_.StartsBlock(address); }
  bool Contains(CUdeviceptr address) const {
    return large_.Contains(address) || small_.Contains(address);
  }

 private:
  std::optional<Range> AddBlock(Arena& arena, Bytes size);
  void Release(Arena& arena, Bytes keep);
  void Advise(Range block) const;

  const CUdevice device_;
  const Options& options_;
  Arena large_;
  Arena small_;
  CUdeviceptr contiguous_next_ = 0;
};

}  // namespace forefetch::managed
