// Writes a segment back while it is still mapped and the link is idle, so that it can leave at
// once.
#pragma once

#include <optional>

#include "shim/engines/pinned/movers/checksum.h"
#include "shim/engines/pinned/movers/mapper.h"

namespace forefetch::pinned {

// A kernel may write during the copy. So each piece goes through a buffer of our own, where it is
// summed: the digest is that of the bytes which reached the host, whatever they are.
//
// It works on the evictor's thread. Every method needs the table's lock held, and may let go of it.
class EarlyCopier {
 public:
  EarlyCopier(SegmentTable& table, Tiers& tiers, Checksummer& checksummer)
      : table_(table), tiers_(tiers), checksummer_(checksummer) {}

  // Starts the next copy, if one is ready and none is under way.
  void Begin();
  // Returns whether a copy has ended. With `abandon`, it waits for that and discards the result.
  bool Finish(bool abandon = false);
  bool busy() const { return copy_.has_value(); }

 private:
  struct Copy {
    const Segment* segment;
    Backing host;
    std::uint64_t began_ns;
    std::optional<Checksummer::Pending> pending{};
  };

  SegmentTable& table_;
  Tiers& tiers_;
  Checksummer& checksummer_;
  std::optional<Copy> copy_;
};

}  // namespace forefetch::pinned
