#include "prefetch/plan/level_tree.h"

#include <algorithm>
#include <bit>

namespace forefetch {
namespace {
constexpr std::int64_t kLowest = std::numeric_limits<std::int64_t>::min() / 2;
}  // namespace

LevelTree::LevelTree(Tick length, std::int64_t level)
    : length_(length), nodes_(2 * std::bit_ceil(static_cast<std::size_t>(length))) {
  nodes_[1] = {level, level};
}

void LevelTree::Add(Tick from, Tick to, std::int64_t amount) {
  const Tick lap = from / length_ * length_;
  AddUnder(1, {0, length_}, {from - lap, to - lap}, amount);
  AddUnder(1, {0, length_}, {0, to - lap - length_}, amount);
}

std::int64_t LevelTree::Max(Tick from, Tick to) const {
  const Tick lap = from / length_ * length_;
  return std::max(MaxUnder(1, {0, length_}, {from - lap, to - lap}),
                  MaxUnder(1, {0, length_}, {0, to - lap - length_}));
}

Tick LevelTree::ClearSince(Tick from, Tick to, std::int64_t limit) const {
  const Tick lap = from / length_ * length_;
  for (const Tick start : {lap + length_, lap}) {
    const Tick last = LastAbove(1, {0, length_}, {from - start, to - start}, limit);
    if (last >= 0) return start + last + 1;
  }
  return from;
}

Tick LevelTree::LastAbove(std::size_t node, Span covered, Span range, std::int64_t limit) const {
  if (std::min(range.to, covered.to) <= std::max(range.from, covered.from)) return -1;
  if (nodes_[node].max <= limit) return -1;
  if (covered.to - covered.from == 1) return covered.from;
  const Tick middle = (covered.from + covered.to) / 2;
  limit -= nodes_[node].added;
  const Tick last = LastAbove((2 * node) + 1, {middle, covered.to}, range, limit);
  return last >= 0 ? last : LastAbove(2 * node, {covered.from, middle}, range, limit);
}

void LevelTree::AddUnder(std::size_t node, Span covered, Span range, std::int64_t amount) {
  if (std::min(range.to, covered.to) <= std::max(range.from, covered.from)) return;
  Node& self = nodes_[node];
  if (range.from <= covered.from && covered.to <= range.to) {
    self.max += amount;
    self.added += amount;
    return;
  }
  const Tick middle = (covered.from + covered.to) / 2;
  AddUnder(2 * node, {covered.from, middle}, range, amount);
  AddUnder((2 * node) + 1, {middle, covered.to}, range, amount);
  self.max = self.added + std::max(nodes_[2 * node].max, nodes_[(2 * node) + 1].max);
}

std::int64_t LevelTree::MaxUnder(std::size_t node, Span covered, Span range) const {
  if (std::min(range.to, covered.to) <= std::max(range.from, covered.from)) return kLowest;
  if (range.from <= covered.from && covered.to <= range.to) return nodes_[node].max;
  const Tick middle = (covered.from + covered.to) / 2;
  return nodes_[node].added + std::max(MaxUnder(2 * node, {covered.from, middle}, range),
                                       MaxUnder((2 * node) + 1, {middle, covered.to}, range));
}

}  // namespace forefetch
