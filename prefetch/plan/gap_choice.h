// Two ways to choose the gaps in which units leave the card, so that at most `allowance` bytes are
// ever on it. Each returns indices into the timeline's gaps. Where one launch alone needs more than
// the allowance, they come as near as they can.
#pragma once

#include <cstddef>
#include <vector>

#include "prefetch/plan/timeline.h"

namespace forefetch {

using GapChoice = std::vector<std::size_t>;

// Takes the longest gaps, and among similar ones those that keep the link evenly busy through the
// cycle. Best for weights that are read once a pass. Units above `largest` are a last resort,
// because the room in which a unit is streamed is lost to the resident set.
class SpreadChooser {
 public:
  // Among gaps of similar length, those of `preferred` units come first, and those of `avoided`
  // ones last.
  SpreadChooser(const Timeline& timeline, Bytes largest,
                const absl::flat_hash_set<UnitId>& preferred = {},
                const absl::flat_hash_set<UnitId>& avoided = {});
  GapChoice Choose(std::int64_t allowance) const;
  // Prefers a shorter gap that ends while the link is idle to a longer one that would be late. The
  // link carries `bytes_per_cycle` while the kernels run, and at most `slack` ahead of them.
  GapChoice ChoosePaced(std::int64_t allowance, double bytes_per_cycle, Bytes slack) const;

 private:
  const Timeline& timeline_;
  std::vector<std::size_t> order_;
};

// Whenever room runs out, takes the gap that ends last. It moves the fewest bytes where units are
// used several times a pass, as in training, but bunches its transfers.
GapChoice ChooseFurthest(const Timeline& timeline, std::int64_t allowance);

}  // namespace forefetch
