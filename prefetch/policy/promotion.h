// Decides when data that kernels read from host memory has earned a place on the card.
#pragma once

#include <cstdint>

#include "absl/container/btree_map.h"
#include "prefetch/model/use.h"

namespace forefetch {

// Not thread-safe.
class Promotion {
 public:
  // One launch's read of an extent that is far, in whole or in part.
  struct FarRead {
    std::uint64_t address = 0;  // Of the extent.
    Tick now = 0;
    Bytes bytes = 0;  // That are far.
    double ns = 0;    // What the launch takes because of them. 0 until it has been measured.
    double link_bytes_per_ns = 0;
    bool bulky = false;         // The extent is too large to be moved for a single use.
    bool under_plan = false;    // Free room is then the plan's.
    bool planned_far = false;   // The plan takes it to be read sparsely.
    bool planned_near = false;  // The plan wants it on the card.
  };

  struct Verdict {
    bool takes_free_room = false;
    Tick displaces_before = -kNever;  // It may displace what was last used before this launch.
    bool misjudged = false;           // The plan is wrong to leave it far.
  };

  Verdict Weigh(const FarRead& read);
  // Cancels the debts of the extents that start in [from, to).
  void Forgive(std::uint64_t from, std::uint64_t to);

 private:
  // Time that kernels have lost to far reads, and since when.
  struct Debt {
    double ns = 0;
    Tick since = 0;
  };

  absl::btree_map<std::uint64_t, Debt> debts_;
};

}  // namespace forefetch
