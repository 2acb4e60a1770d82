#include "shim/memory/arena.h"

#include <iterator>

namespace forefetch {

void Arena::Insert(Range range) {
  free_.emplace(range.address, range.size);
  free_by_size_.emplace(range.size, range.address);
  const auto block = blocks_.find(range.address);
  if (block != blocks_.end() && block->second == range.size) empty_blocks_.insert(range.address);
}

void Arena::Erase(Range range) {
  free_.erase(range.address);
  free_by_size_.erase({range.size, range.address});
  empty_blocks_.erase(range.address);
}

void Arena::AddBlock(Range block) {
  blocks_.emplace(block.address, block.size);
  reserved_ += block.size;
  Insert(block);
}

std::optional<std::uint64_t> Arena::Allocate(Bytes size) {
  const auto best = free_by_size_.lower_bound({size, 0});
  if (best == free_by_size_.end()) return std::nullopt;
  const std::uint64_t address = best->second;
  AllocateAt({address, size});
  return address;
}

bool Arena::AllocateAt(Range range) {
  const auto it = free_.find(range.address);
  if (it == free_.end() || it->second < range.size) return false;
  const Bytes available = it->second;
  Erase({range.address, available});
  if (available > range.size) Insert({range.end(), available - range.size});
  return true;
}

void Arena::Free(Range range) {
  // Blocks may happen to be adjacent, but the driver knows them apart.
  if (const auto after = free_.find(range.end());
      after != free_.end() && !blocks_.contains(range.end())) {
    const Range next{after->first, after->second};
    Erase(next);
    range.size += next.size;
  }
  if (const auto it = free_.lower_bound(range.address);
      it != free_.begin() && !blocks_.contains(range.address)) {
    const Range previous{std::prev(it)->first, std::prev(it)->second};
    if (previous.end() == range.address) {
      Erase(previous);
      range = {previous.address, previous.size + range.size};
    }
  }
  Insert(range);
}

std::optional<Range> Arena::TakeSpareBlock(Bytes keep) {
  if (empty_blocks_.empty()) return std::nullopt;
  const Range block{*empty_blocks_.rbegin(), blocks_.at(*empty_blocks_.rbegin())};
  if (empty_blocks_.size() == 1 && block.size <= keep) return std::nullopt;
  Erase(block);
  blocks_.erase(block.address);
  reserved_ -= block.size;
  return block;
}

bool Arena::Contains(std::uint64_t address) const {
  const auto it = blocks_.upper_bound(address);
  return it != blocks_.begin() && address - std::prev(it)->first < std::prev(it)->second;
}

}  // namespace forefetch
