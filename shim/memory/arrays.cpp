#include "shim/memory/arrays.h"

#include <algorithm>
#include <utility>

namespace forefetch {

bool Arrays::Add(Handle handle, Range range) {
  Remove(handle);
  bool alone = range.size > 0;
  for (auto it = by_end_.upper_bound(range.address);
       it != by_end_.end() && it->second.range.Overlap(range) > 0;
       it = by_end_.upper_bound(range.address)) {
    Remove(it->second.handle);
    alone = false;
  }
  if (!alone) return false;
  ranges_.emplace(handle, range);
  by_end_.emplace(range.end(), Array{range, handle});
  bytes_ += range.size;
  widest_between_.reset();
  return true;
}

std::optional<Range> Arrays::Remove(Handle handle) {
  const auto node = ranges_.extract(handle);
  if (node.empty()) return std::nullopt;
  by_end_.erase(node.mapped().end());
  bytes_ -= node.mapped().size;
  widest_between_.reset();
  return node.mapped();
}

std::optional<Range> Arrays::At(std::uint64_t address) const {
  const auto it = by_end_.upper_bound(address);
  if (it == by_end_.end() || !it->second.range.Holds(address)) return std::nullopt;
  return it->second.range;
}

Range Arrays::Around(std::uint64_t address, Bytes largest) const {
  std::uint64_t from = Minus(address + 1, std::max<Bytes>(largest, 1));
  std::uint64_t to = address + std::max<Bytes>(largest, 1);
  const auto after = by_end_.upper_bound(address);
  if (after != by_end_.end()) to = std::min(to, after->second.range.address);
  if (after != by_end_.begin()) from = std::max(from, std::prev(after)->first);
  return {from, to - from};
}

Bytes Arrays::WidestGapBefore(Range pool, std::uint64_t address) {
  const Bytes all = address - pool.address;
  if (by_end_.empty()) return all;
  const std::uint64_t first = by_end_.begin()->second.range.address;
  if (!widest_between_) {
    std::uint64_t previous = first;
    widest_between_ = 0;
    for (const auto& [end, array] : by_end_)
      widest_between_ =
          std::max(*widest_between_, array.range.address - std::exchange(previous, end));
  }
  return std::min(all, std::max({Minus(first, pool.address), *widest_between_,
                                 Minus(address, by_end_.rbegin()->first)}));
}

}  // namespace forefetch
