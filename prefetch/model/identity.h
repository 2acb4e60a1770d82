// Names for regions that survive a restart, which addresses do not.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>
#include <string_view>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "prefetch/model/use.h"

namespace forefetch {

// A hash that is the same in every process.
constexpr std::uint64_t StableMix(std::uint64_t seed, std::uint64_t value) {
  std::uint64_t x = (seed * 0x9e3779b97f4a7c15) + value + 1;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

KernelKey KeyOfKernel(std::string_view name);

// The cue for a launch of `kernel` with these uses.
Use Signature(Tick tick, KernelKey kernel, std::span<const Use> uses);

// A region is "the n-th live one of its size" on its device. A loop that frees and allocates again
// therefore sees the same identities on every pass.
struct Identity {
  Bytes size = 0;
  std::uint32_t slot = 0;
  bool carved = false;  // It holds tensors that are smaller than itself: see Granularity.

  // Pieces are numbered in a row. The numbers are hashes, so only policies may go by them.
  static constexpr std::uint64_t kMostPieces = std::uint64_t{1} << 24U;
  UnitId Piece(std::uint64_t index) const {
    return UnitId{StableMix(StableMix(size, slot), carved ? 1 : 0) + index};
  }
};

class Identities {
 public:
  Identity Take(Bytes size);
  void Return(Identity identity);

 private:
  struct Slots {
    std::uint32_t next = 0;
    absl::btree_set<std::uint32_t> vacant;
  };
  absl::flat_hash_map<Bytes, Slots> slots_;
};

// Streaming needs room for an extent in use, the next one, and whatever the kernels write.
constexpr bool IsBulky(Bytes extent, Bytes budget) { return extent > budget / 3; }

// How a region divides into segments, which are what moves, and units, which are what plans name.
//
// Segments lie on a grid that is fixed when the region is made, so a new tensor never needs a copy
// or a wait, and segments of one size take over each other's memory. A region is one unit, until
// tensors are carved from it: then each segment is a unit, and a launch names those that its
// tensors overlap.
struct Granularity {
  static constexpr Bytes kPage = MiB(2);  // Segments take whole pages.

  Bytes smallest = 0;  // Smaller regions are not planned: they stay on the card.
  Bytes largest = std::numeric_limits<Bytes>::max();  // Larger ones are in pieces from the start.
  Bytes piece = 0;
  Bytes budget = std::numeric_limits<Bytes>::max();  // Of the card.

  Granularity Under(Bytes gpu_budget) const { return {smallest, largest, piece, gpu_budget}; }

  bool Plans(Bytes size) const { return size >= smallest; }
  Bytes SegmentSize(Bytes size) const;
  // Whether a tensor between these offsets leaves a whole segment of its region to others.
  bool Carves(Bytes size, Bytes from, Bytes to) const {
    const Bytes segment = SegmentSize(size);
    return size <= largest && (from >= segment || (to < size && RoundUp(to, segment) < size));
  }
  Bytes PieceSize(Identity identity) const {
    return identity.carved || identity.size > largest ? SegmentSize(identity.size) : identity.size;
  }

  struct Piece {
    UnitId unit;
    Bytes offset;
    Bytes size;
  };
  // The unit that holds `offset`, which must lie within the region.
  Piece PieceAt(Identity identity, Bytes offset) const;

  // Visits the units that hold `length` bytes from `offset`, or just that byte for a length of 0.
  void ForEachPiece(Identity identity, Bytes offset, Bytes length, auto visit) const {
    if (!Plans(identity.size) || offset >= identity.size) return;
    const Bytes end = offset + std::clamp<Bytes>(length, 1, identity.size - offset);
    while (offset < end) {
      const Piece found = PieceAt(identity, offset);
      visit(found);
      offset = found.offset + found.size;
    }
  }
};

}  // namespace forefetch
