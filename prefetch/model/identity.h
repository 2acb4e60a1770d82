// Names for allocations that survive a restart, which addresses do not.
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

// An allocation is "the n-th live one of its size" on its device. A loop that frees and allocates
// again therefore sees the same identities on every pass.
struct Identity {
  Bytes size = 0;
  std::uint32_t slot = 0;

  // Pieces are numbered in a row, from a hash that leaves room for them all.
  static constexpr std::uint64_t kMostPieces = std::uint64_t{1} << 24U;
  UnitId Piece(std::uint64_t index) const {
    return UnitId{(StableMix(size, slot) * 2 * kMostPieces) + index};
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

// How an engine divides allocations into units.
struct Granularity {
  static constexpr Bytes kPage = MiB(2);  // Units take whole pages.

  Bytes smallest = 0;  // Smaller allocations are not planned: they stay on the card.
  Bytes largest = std::numeric_limits<Bytes>::max();  // Larger ones are cut into pieces.
  Bytes piece = 0;

  bool Plans(Bytes size) const { return size >= smallest; }
  Bytes PieceSize(Bytes size) const { return size > largest ? piece : size; }

  struct Piece {
    UnitId unit;
    Bytes offset;
    Bytes size;
  };
  // The unit that holds `offset`, which must lie within the allocation.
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
