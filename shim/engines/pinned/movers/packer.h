// Packs a segment as it leaves, into device memory. The spiller may take it on from there.
#pragma once

#include <optional>

#include "shim/engines/pinned/movers/mapper.h"

namespace forefetch::pinned {

// The raw bytes are given up only once the packed ones have been unpacked and compared with them.
//
// It works on the evictor's thread. Unless it says otherwise, a method needs the table's lock held.
class Packer {
 public:
  struct Attempt {
    Backing chunks;
    codec::Layout layout;
    std::size_t slot;
    std::optional<Event> done{};  // Nothing if the driver has refused.
  };

  Packer(SegmentTable& table, Tiers& tiers) : table_(table), tiers_(tiers), mapper_(table, tiers) {}

  // The device memory that packing the segment would take, or 0 if it is not to be packed.
  Bytes RoomFor(const Segment& segment) const;
  // Keeps that much from the fetcher, for as long as there is anything to pack.
  void Earmark(Bytes room);

  // Takes that memory, if it is free. May let go of the lock.
  std::optional<Attempt> Prepare(const Claim& claim);
  // These two run without the lock, on a segment that is unmapped.
  void Start(Attempt& attempt, const Backing& raw) const;
  Event::Progress Poll(const Attempt& attempt) const { return stream_.Poll(attempt.done); }
  // Once it has ended. Returns whether the packed bytes are now the segment's copy.
  bool Finish(const Claim& claim, Attempt& attempt, bool failed);

 private:
  SegmentTable& table_;
  Tiers& tiers_;
  const Mapper mapper_;
  const Stream stream_{Stream::Priority::kHighest};
  const Tallies tallies_;
  std::size_t next_slot_ = 0;
  Bytes earmarked_ = 0;
};

}  // namespace forefetch::pinned
