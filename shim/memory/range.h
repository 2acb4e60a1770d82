// A run of addresses.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/units.h"

namespace forefetch {

struct Range {
  std::uint64_t address = 0;
  Bytes size = 0;

  std::uint64_t end() const { return address + size; }
  bool Holds(std::uint64_t other) const { return other - address < size; }
  bool Covers(Range other) const { return address <= other.address && other.end() <= end(); }
  Bytes Overlap(Range other) const {
    const std::uint64_t from = std::max(address, other.address);
    return std::max(std::min(end(), other.end()), from) - from;
  }
  bool operator==(const Range&) const = default;
};

}  // namespace forefetch
