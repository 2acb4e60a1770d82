// Moves packed copies from the card to the host.
#pragma once

#include <optional>

#include "shim/engines/pinned/movers/mapper.h"

namespace forefetch::pinned {

// It works on the evictor's thread. Every method needs the table's lock held, and may let go of it.
class Spiller {
 public:
  Spiller(SegmentTable& table, Tiers& tiers, const Stream& link)
      : table_(table), tiers_(tiers), mapper_(table, tiers), link_(link) {}

  // Starts on the next copy that belongs on the host, unless one is under way. Returns whether it
  // has done anything.
  bool Begin();
  // Returns whether a copy has ended. With `abandon`, it waits for that and discards the result.
  bool Finish(bool abandon = false);
  bool busy() const { return spill_.has_value(); }

 private:
  struct Spill {
    Claim claim;
    std::uint64_t began_ns;
    Backing host{};
    std::optional<Event> done{};  // Nothing if there is no host memory, or the driver has refused.
  };

  SegmentTable& table_;
  Tiers& tiers_;
  const Mapper mapper_;
  const Stream& link_;
  std::optional<Spill> spill_;
};

}  // namespace forefetch::pinned
