// How far past a pointer a kernel reads, in allocations that move in pieces.
//
// An argument names only the piece that it points into. Faults show the rest, but only while those
// pieces are off the card, which for most launches is never. So what one launch's faults show is
// taken to hold for every launch that names the same piece.
#pragma once

#include <span>
#include <vector>

#include "prefetch/model/use.h"

namespace forefetch {

class Reach {
 public:
  // Learns from the faults that run on from a piece which their launch names, and removes them.
  // `faults` is sorted by tick and unit, and `history` by tick. Returns the bytes newly learned.
  Bytes Absorb(std::vector<Use>& faults, std::span<const Use> history);
  // Learns what another Reach added to the cycle.
  void Relearn(const Cycle& cycle);

  // Follows each argument with the pieces that it implies, until the cycle is too large to plan.
  void Extend(Cycle& cycle) const;

 private:
  // Returns the bytes newly learned. `faults` lie after `named` in its allocation, in order.
  Bytes Learn(const Use& named, std::span<const Use> faults);

  absl::flat_hash_map<UnitId, std::vector<Bytes>> followers_;  // The sizes of the next pieces.
};

}  // namespace forefetch
