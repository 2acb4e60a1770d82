#include "shim/memory/extents.h"

namespace forefetch {

bool Extents::Add(Extent extent) {
  const Range range = extent.range;
  const auto first = extents_.upper_bound(range.address);
  auto last = first;
  std::optional<Extent> before;
  std::optional<Extent> after;
  for (; last != extents_.end() && last->second.range.address < range.end(); ++last) {
    const auto& [old, life] = last->second;
    if (life == Extent::Life::kLive) return false;
    if (old.address < range.address) before = {{old.address, range.address - old.address}, life};
    if (old.end() > range.end()) after = {{range.end(), old.end() - range.end()}, life};
  }
  // The allocator nearly always hands out the very block that it took back.
  if (first != last && first->second.range == range) {
    first->second = extent;
    return true;
  }
  extents_.erase(first, last);
  for (const std::optional<Extent>& part : {std::optional(extent), before, after}) {
    if (part) extents_.emplace(part->range.end(), *part);
  }
  return true;
}

bool Extents::Kill(Range tensor) {
  const auto it = extents_.find(tensor.end());
  if (it == extents_.end() || it->second != Extent{tensor, Extent::Life::kLive}) return false;
  it->second.life = Extent::Life::kDead;
  return true;
}

std::vector<Range> Extents::Touch(Range range) {
  std::vector<Range> touched;
  for (auto it = extents_.upper_bound(range.address);
       it != extents_.end() && it->second.range.address < range.end(); ++it) {
    if (it->second.life != Extent::Life::kDead) continue;
    it->second.life = Extent::Life::kTouched;
    touched.push_back(it->second.range);
  }
  return touched;
}

bool Extents::IsDead(Range range) const {
  Bytes dead = 0;
  ForEachIn(range, [&](const Extent& extent) {
    if (extent.life == Extent::Life::kDead) dead += extent.range.Overlap(range);
  });
  return dead == range.size;
}

}  // namespace forefetch
