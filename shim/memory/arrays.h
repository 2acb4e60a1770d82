// The arrays that are known to live in a pool, which also holds allocations that are not known.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "shim/memory/range.h"

namespace forefetch {

// Not thread-safe.
class Arrays {
 public:
  using Handle = const void*;

  bool Knows(Handle handle) const { return ranges_.contains(handle); }
  // Of two that overlap, one is a view or out of date, so neither is believed. It then gives false.
  bool Add(Handle handle, Range range);
  // Gives its range, if that was believed.
  std::optional<Range> Remove(Handle handle);
  Bytes bytes() const { return bytes_; }

  std::optional<Range> At(std::uint64_t address) const;
  // Covers any allocation of up to `largest` bytes that holds the address, and no known array.
  Range Around(std::uint64_t address, Bytes largest) const;
  // No free block of the pool that lies before the address is larger.
  Bytes WidestGapBefore(Range pool, std::uint64_t address);

 private:
  struct Array {
    Range range;
    Handle handle;
  };

  absl::flat_hash_map<Handle, Range> ranges_;
  absl::btree_map<std::uint64_t, Array> by_end_;
  Bytes bytes_ = 0;
  std::optional<Bytes> widest_between_;  // Of the gaps between two arrays.
};

}  // namespace forefetch
