// Rules out most addresses that lie in none of a growing set of ranges, with no lock.
#pragma once

#include <cuda.h>

#include <array>
#include <atomic>
#include <cstdint>

#include "shim/memory/range.h"

namespace forefetch {

// Thread-safe. It never forgets a range: a driver hands out the same addresses again.
class AddressFilter {
 public:
  void Add(Range range) {
    for (auto grain = range.address / kGrain; grain * kGrain < range.end(); ++grain)
      words_[WordOf(grain)].fetch_or(BitOf(grain), std::memory_order_relaxed);
  }

  bool MayHold(CUdeviceptr address) const {
    const std::uint64_t grain = address / kGrain;
    return (words_[WordOf(grain)].load(std::memory_order_relaxed) & BitOf(grain)) != 0;
  }

 private:
  // Addresses 2 TiB apart share a bit.
  static constexpr Bytes kGrain = MiB(32);
  static constexpr std::size_t kWords = 1024;

  static std::size_t WordOf(std::uint64_t grain) { return grain / 64 % kWords; }
  static std::uint64_t BitOf(std::uint64_t grain) { return std::uint64_t{1} << (grain % 64); }

  std::array<std::atomic<std::uint64_t>, kWords> words_{};
};

}  // namespace forefetch
