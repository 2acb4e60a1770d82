// The program's pinned host memory, by address.
#pragma once

#include <cuda.h>

#include <atomic>
#include <limits>

#include "absl/container/btree_map.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "shim/memory/range.h"

namespace forefetch {

// Thread-safe.
class HostBuffers {
 public:
  void Add(Range buffer, CUcontext context) ABSL_LOCKS_EXCLUDED(mutex_);
  // Call these before the driver frees the memory.
  void Remove(CUdeviceptr start) ABSL_LOCKS_EXCLUDED(mutex_);
  void RemoveAll(CUcontext context) ABSL_LOCKS_EXCLUDED(mutex_);

  // Rules out most words that are no address of theirs, without the lock.
  bool MayHold(CUdeviceptr address) const {
    return address >= lowest_.load(std::memory_order_relaxed) &&
           address < highest_.load(std::memory_order_relaxed);
  }
  // Visits the buffer that holds `address`, if there is one. It is not freed meanwhile.
  void Read(CUdeviceptr address, absl::FunctionRef<void(Range)> visit) const
      ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  struct Buffer {
    Range range;
    CUcontext context;
  };

  std::atomic<CUdeviceptr> lowest_ = std::numeric_limits<CUdeviceptr>::max();
  std::atomic<CUdeviceptr> highest_ = 0;
  mutable absl::Mutex mutex_;
  absl::btree_map<CUdeviceptr, Buffer> buffers_ ABSL_GUARDED_BY(mutex_);  // By their starts.
};

}  // namespace forefetch
