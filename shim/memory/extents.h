// The tensors in one region, as the program's allocator reports them.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/btree_map.h"
#include "shim/memory/range.h"

namespace forefetch {

// How far a pointer reaches. A freed tensor remains an extent until another takes its place, since
// a program may still launch work on it.
struct Extent {
  enum class Life : std::uint8_t {
    kLive,
    kDead,
    kTouched,  // Freed, but named since. It is kept until the allocator hands it out again.
  };

  Range range;
  Life life = Life::kLive;

  bool operator==(const Extent&) const = default;
};

// Extents never overlap. Nothing is known of addresses between them. Not thread-safe.
class Extents {
 public:
  // False, with nothing changed, if it overlaps a live tensor.
  [[nodiscard]] bool Add(Extent extent);
  // False, with nothing changed, unless exactly this tensor is live.
  [[nodiscard]] bool Kill(Range tensor);
  // Returns the dead extents that overlap `range`, which are dead no longer.
  std::vector<Range> Touch(Range range);

  // In order of address.
  void ForEachIn(Range range, auto visit) const {
    for (auto it = extents_.upper_bound(range.address);
         it != extents_.end() && it->second.range.address < range.end(); ++it) {
      visit(it->second);
    }
  }
  // Whether dead extents cover all of it.
  bool IsDead(Range range) const;
  bool empty() const { return extents_.empty(); }

 private:
  absl::btree_map<std::uint64_t, Extent> extents_;  // By their ends.
};

}  // namespace forefetch
