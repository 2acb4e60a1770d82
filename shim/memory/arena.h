// Carves ranges out of large blocks, and joins them again when they are freed.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "shim/memory/range.h"

namespace forefetch {

// Only arithmetic: the caller gets the blocks and does the locking. Each call takes logarithmic
// time. A range starts as aligned as its block's start and all the sizes are.
class Arena {
 public:
  void AddBlock(Range block);
  // Takes the start of the smallest free range that fits, so successive ranges lie end to end.
  std::optional<std::uint64_t> Allocate(Bytes size);
  // Takes exactly `range`, if a free range starts there and is long enough.
  bool AllocateAt(Range range);
  void Free(Range range);

  // Removes a wholly free block, unless it is the only one of them and no larger than `keep`.
  std::optional<Range> TakeSpareBlock(Bytes keep);
  bool Contains(std::uint64_t address) const;
  bool StartsBlock(std::uint64_t address) const { return blocks_.contains(address); }
  Bytes reserved() const { return reserved_; }

 private:
  void Insert(Range range);
  void Erase(Range range);

  absl::btree_map<std::uint64_t, Bytes> blocks_;
  absl::btree_set<std::uint64_t> empty_blocks_;
  absl::btree_map<std::uint64_t, Bytes> free_;
  absl::btree_set<std::pair<Bytes, std::uint64_t>> free_by_size_;
  Bytes reserved_ = 0;
};

}  // namespace forefetch
