// A level for each tick of a cycle, with range addition and range maximum in logarithmic time.
#pragma once

#include <cstdint>
#include <vector>

#include "prefetch/model/use.h"

namespace forefetch {

// Ranges are [from, to), non-negative and at most `length` long. They wrap around the cycle.
class LevelTree {
 public:
  LevelTree(Tick length, std::int64_t level);

  void Add(Tick from, Tick to, std::int64_t amount);
  std::int64_t Max(Tick from, Tick to) const;
  std::int64_t Max() const { return nodes_[1].max; }

  // The least tick in [from, to] such that no level from there until `to` exceeds `limit`.
  Tick ClearSince(Tick from, Tick to, std::int64_t limit) const;

 private:
  struct Node {
    std::int64_t max = 0;    // Of the subtree, `added` included.
    std::int64_t added = 0;  // To the whole subtree.
  };
  struct Span {
    Tick from;
    Tick to;
  };

  void AddUnder(std::size_t node, Span covered, Span range, std::int64_t amount);
  std::int64_t MaxUnder(std::size_t node, Span covered, Span range) const;
  // The last tick in `range` whose level exceeds `limit`, or -1.
  Tick LastAbove(std::size_t node, Span covered, Span range, std::int64_t limit) const;

  Tick length_;
  std::vector<Node> nodes_;
};

}  // namespace forefetch
