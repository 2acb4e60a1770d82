// Keyed 128-bit checksums of device memory, by which write-backs of unchanged data are skipped.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <optional>
#include <span>

#include "shim/cuda/cuda_handles.h"
#include "shim/engines/pinned/segments/segment.h"

namespace forefetch::pinned {

// Used by one thread at a time.
class Checksummer {
 public:
  static constexpr std::size_t kSlots = 16;  // Checksums that may be under way at once.

  struct Pending {
    Event done;
    std::size_t slot = 0;
  };

  // Loads a module, which may wait for running kernels.
  Checksummer();
  Checksummer(const Checksummer&) = delete;
  Checksummer& operator=(const Checksummer&) = delete;
  ~Checksummer();

  // Nothing if the kernel cannot run.
  std::optional<Pending> Start(std::span<const Chunk> chunks);
  // Once `pending.done` is.
  Digest Result(const Pending& pending) const { return results_[pending.slot]; }

 private:
  CUresult Enqueue(std::span<const Chunk> chunks, std::size_t slot);

  Stream stream_{Stream::Priority::kHighest};
  CUmodule module_ = nullptr;
  CUfunction kernel_ = nullptr;
  CUdeviceptr sums_ = 0;
  Digest* results_ = nullptr;  // Pinned.
  Digest key_{};
  std::size_t next_slot_ = 0;
};

}  // namespace forefetch::pinned
