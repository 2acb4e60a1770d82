// Launches the kernels that pack and unpack a segment's bytes.
#pragma once

#include <cuda.h>

#include "base/units.h"
#include "shim/cuda/cuda_handles.h"
#include "shim/engines/pinned/codec/format.h"

namespace forefetch::pinned {

// Memory that kernels can reach, as the codec is given it.
class PageList {
 public:
  // `size` is whole pages.
  void Append(CUdeviceptr address, Bytes size);
  const codec::Pages& pages() const { return pages_; }
  // 0 if there are more than a job can name.
  std::uint32_t bytes() const { return count_ <= pages_.size() ? count_ * codec::kPageBytes : 0; }

 private:
  codec::Pages pages_{};
  std::size_t count_ = 0;
};

// How some bytes pack.
struct Packing {
  codec::Layout layout;
  Bytes stored;

  // The best layout for the sample that the tally has counted, and about what it will store.
  static Packing Estimate(const codec::Tally& tally, Bytes raw);
  static Packing WithEscapes(codec::Layout layout, Bytes raw, Bytes escapes);

  Bytes footprint() const { return RoundUp(stored, codec::kPageBytes); }
};

// A row of tallies on the device. Used by one thread at a time.
class Tallies {
 public:
  static constexpr std::size_t kCount = 16;

  Tallies();
  Tallies(const Tallies&) = delete;
  Tallies& operator=(const Tallies&) = delete;
  ~Tallies();

  explicit operator bool() const { return results_ != nullptr; }
  CUdeviceptr address(std::size_t index) const { return device_ + (index * sizeof(codec::Tally)); }
  // These bracket the kernels.
  CUresult Clear(std::size_t first, std::size_t count, CUstream stream) const;
  CUresult Fetch(std::size_t first, std::size_t count, CUstream stream) const;
  // Once the stream has passed `Fetch`.
  const codec::Tally& operator[](std::size_t index) const { return results_[index]; }

 private:
  CUdeviceptr device_ = 0;
  codec::Tally* results_ = nullptr;  // Pinned.
};

// Thread-safe. Each call only enqueues work.
class Codec {
 public:
  // Loads a module, which may wait for running kernels.
  Codec();
  Codec(const Codec&) = delete;
  Codec& operator=(const Codec&) = delete;
  ~Codec();

  explicit operator bool() const { return loaded_; }
  // For unpacking, which launches wait for.
  const Stream& stream() const { return stream_; }

  CUresult Sample(const PageList& raw, CUdeviceptr tally, CUstream stream) const;
  // The result is good if the tally's escapes fit `packed`, and it has no mismatches.
  CUresult Pack(const PageList& packed, const PageList& raw, codec::Layout layout,
                CUdeviceptr tally, CUstream stream) const;
  CUresult Unpack(const PageList& raw, const PageList& packed, codec::Layout layout,
                  CUstream stream) const;

 private:
  const Stream stream_{Stream::Priority::kHighest};
  CUmodule module_ = nullptr;
  CUfunction sample_ = nullptr;
  CUfunction pack_ = nullptr;
  CUfunction unpack_ = nullptr;
  bool loaded_ = false;
};

}  // namespace forefetch::pinned
