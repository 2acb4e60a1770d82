// The changes to a segment's backing that need no drain and no mover.
#pragma once

#include <optional>

#include "shim/engines/pinned/segments/segment_table.h"
#include "shim/engines/pinned/tiers/tiers.h"

namespace forefetch::pinned {

using Claim = SegmentTable::Claim;

// Every method needs the table's lock held, and may let go of it.
class Mapper {
 public:
  Mapper(SegmentTable& table, Tiers& tiers) : table_(table), tiers_(tiers) {}

  // Memory for a segment. Host memory comes, if need be, at the expense of resident ones' copies.
  std::optional<Backing> Take(Tier tier, Bytes size, Purpose purpose = Purpose::kBacking) const;
  // Gives an empty segment memory in that tier.
  CUresult Back(const Claim& claim, Tier tier) const;
  // The same, in the other tier if that one fails.
  CUresult BackAnywhere(const Claim& claim, Tier preferred) const;
  // Moves an away segment's host copy out of registered memory.
  CUresult MakeMappable(const Claim& claim) const;
  // Gives an away segment that is packed its raw bytes back, in that tier. It waits for a kernel.
  CUresult Unpack(const Claim& claim, Tier tier) const;
  // Maps an away segment: a raw copy where it is, and a packed one unpacked into either tier.
  CUresult MapCopy(const Claim& claim, Tier preferred) const;
  // Leaves a far segment away. On failure it stays far.
  void UnmapFar(const Claim& claim) const;
  // Maps a segment that is away or empty, as best it can.
  CUresult MapInPlace(const Segment& segment) const;

  // Gives up a copy that the card's memory makes needless.
  void DropCopy(const Claim& claim) const;
  // The same without a claim, if the segment is resident.
  void DropSpareCopy(const Segment& segment) const;
  // Gives up an away segment's staged copy.
  void DropStaged(const Segment& segment) const;
  // Frees the device memory that packing can do without: the staging, and resident ones' copies.
  void DropCardSpares() const;
  // Empties a segment that rule 8 has let go. False if the driver refuses.
  bool Discard(const Claim& claim) const;
  // Empties a segment whose region is being freed.
  void Destroy(const Claim& claim) const;

 private:
  // On success the chunks are all that the segment holds.
  CUresult MapTo(const Claim& claim, Backing& chunks) const;

  SegmentTable& table_;
  Tiers& tiers_;
};

}  // namespace forefetch::pinned
