// Rules out most words that are no address in a set of ranges, without a lock.
#pragma once

#include <cuda.h>

#include <array>
#include <atomic>

#include "shim/memory/range.h"

namespace forefetch {

// It knows the 4 GiB windows that a range has ever touched. Kernels' arguments are full of leftover
// pointers to the stack and the heap, which lie between such windows. Thread-safe.
class AddressFilter {
 public:
  void Add(Range range) {
    for (CUdeviceptr window = range.address / kWindow; window <= range.end() / kWindow; ++window)
      words_[WordOf(window)] |= BitOf(window);
  }

  bool MayHold(CUdeviceptr address) const {
    const CUdeviceptr window = address / kWindow;
    return (words_[WordOf(window)].load(std::memory_order_relaxed) & BitOf(window)) != 0;
  }

 private:
  static constexpr Bytes kWindow = GiB(4);
  // Enough for 47 bits of address. Higher ones share these.
  static constexpr std::size_t kWords = 512;

  static std::size_t WordOf(CUdeviceptr window) { return window / 64 % kWords; }
  static std::uint64_t BitOf(CUdeviceptr window) { return std::uint64_t{1} << (window % 64); }

  std::array<std::atomic<std::uint64_t>, kWords> words_{};
};

}  // namespace forefetch
