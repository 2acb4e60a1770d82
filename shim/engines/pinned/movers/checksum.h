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

  // The device memory through which `StartCopy` goes.
  static Bytes StagingBytes(Bytes gpu_budget);

  // Loads a module, which may wait for running kernels.
  explicit Checksummer(Bytes staging_bytes);
  Checksummer(const Checksummer&) = delete;
  Checksummer& operator=(const Checksummer&) = delete;
  ~Checksummer();

  // Nothing if the kernel cannot run.
  std::optional<Pending> Start(std::span<const Chunk> chunks);
  // Copies, and sums exactly the bytes that arrive. One at a time.
  std::optional<Pending> StartCopy(std::span<const Chunk> to, std::span<const Chunk> from);
  bool can_copy() const { return kernel_ != nullptr && copy_stream_; }
  void AwaitCopy() const { Cuda().StreamSynchronize(copy_stream_.get()); }
  // Once `pending.done` is.
  Digest Result(const Pending& pending) const { return results_[pending.slot]; }

 private:
  static constexpr std::size_t kCopySlot = kSlots;

  // Adds chunks to a slot's sum, as the bytes from `offset` on.
  CUresult Add(std::span<const Chunk> chunks, Bytes offset, std::size_t slot, CUstream stream);
  std::optional<Pending> Sum(std::size_t slot, CUstream stream, absl::FunctionRef<CUresult()> add);
  CUdeviceptr SumAt(std::size_t slot) const { return sums_ + (slot * sizeof(Digest)); }

  const Bytes staging_bytes_;
  Stream copy_stream_{Stream::Priority::kHighest};
  Stream stream_{Stream::Priority::kHighest};
  CUmodule module_ = nullptr;
  CUfunction kernel_ = nullptr;
  CUdeviceptr sums_ = 0;       // The staging memory follows them.
  Digest* results_ = nullptr;  // Pinned.
  Digest key_{};
  std::size_t next_slot_ = 0;
};

}  // namespace forefetch::pinned
