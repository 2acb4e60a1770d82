// The packed form of a segment, as the kernels, their launcher and the host reference see it.
//
// A value's *lead* is its upper 16 bits, rotated left by one so that the sign comes last. The
// lead's high byte then holds the exponent, and takes few values in a tensor of weights. Only that
// byte is coded; whatever the data is, every other bit is kept as it is.
//
//   records  one for each tile of 1,024 values: low bytes, bit planes of the codes, and tails
//   heads    one for each tile
//   escapes  the high bytes that have no code, tile by tile in any order
//
// A code is the high byte less the tile's base. The highest code marks an escape.
#pragma once

#include <array>
#include <cstdint>

namespace forefetch::codec {

// One warp takes a tile. Value `128 * group + 4 * lane + i` has bit `8 * i + group` of the lane's
// word in each plane. A tile's escapes are in order of lane, then group, then `i`.
inline constexpr std::uint32_t kLanes = 32;
inline constexpr std::uint32_t kGroups = 8;
inline constexpr std::uint32_t kTileValues = 4 * kLanes * kGroups;
inline constexpr std::uint32_t kPlaneBytes = kTileValues / 8;
inline constexpr std::uint32_t kMostPlanes = 6;
inline constexpr std::uint32_t kBlockThreads = 256;
inline constexpr std::uint32_t kBlockTiles = kBlockThreads / kLanes;
// Prime, so that a sample falls in every part of a matrix's rows.
inline constexpr std::uint32_t kSampleStride = 31;

struct Head {
  std::uint32_t first_escape;
  std::uint32_t base;
};

struct Layout {
  std::uint32_t planes;      // The bits of a code.
  std::uint32_t tail_bytes;  // A value's bytes below its lead: 0 or 2.

  constexpr std::uint32_t escape() const { return (1U << planes) - 1; }
  constexpr std::uint32_t raw_tile_bytes() const { return (2 + tail_bytes) * kTileValues; }
  constexpr std::uint32_t tails_at() const { return kTileValues + (planes * kPlaneBytes); }
  constexpr std::uint32_t record_bytes() const { return tails_at() + (tail_bytes * kTileValues); }
  constexpr std::uint32_t Tiles(std::uint32_t raw_bytes) const {
    return raw_bytes / raw_tile_bytes();
  }
  constexpr std::uint32_t SampledTiles(std::uint32_t raw_bytes) const {
    return (Tiles(raw_bytes) + kSampleStride - 1) / kSampleStride;
  }
  constexpr std::uint32_t HeadsAt(std::uint32_t tiles) const { return tiles * record_bytes(); }
  constexpr std::uint32_t EscapesAt(std::uint32_t tiles) const {
    return HeadsAt(tiles) + (tiles * std::uint32_t{sizeof(Head)});
  }

  // The codes end at the tile's highest byte, or `outliers` exponents below it.
  static constexpr std::uint32_t kMostOutliers = 3;
  constexpr std::uint32_t Base(std::uint32_t highest, std::uint32_t outliers) const {
    const std::uint32_t below = escape() - 1 + (outliers << (planes - 3));
    const std::uint32_t base = highest > below ? highest - below : 0;
    return base + escape() > 255 ? 255 - escape() : base;
  }

  constexpr bool operator==(const Layout&) const = default;
};

// For bf16, fp32 and fp16. The last has three bits of its mantissa in the high byte.
inline constexpr std::uint32_t kLayouts = 3;
constexpr Layout LayoutNumber(std::uint32_t number) {
  return {number == 2 ? kMostPlanes : 3, number == 1 ? 2U : 0U};
}

// Neither form need be contiguous. No access straddles two pages.
inline constexpr std::uint32_t kPageBytes = 2 << 20;
inline constexpr std::uint32_t kMostPages = 64;
using Pages = std::array<std::uint64_t, kMostPages>;

// What kernels add up. It starts at zero.
struct Tally {
  std::array<std::uint32_t, kLayouts> sampled_escapes;
  std::uint32_t fingerprint;  // Of the sample.
  std::uint32_t escapes;      // Those that packing needed, whether or not they fitted.
  std::uint32_t mismatches;
};

// Every kernel's one parameter.
struct Job {
  Pages raw;
  Pages packed;
  std::uint64_t tally;  // If `forefetch_unpack` has one, it only compares.
  Layout layout;
  std::uint32_t raw_bytes;    // Whole pages.
  std::uint32_t escape_room;  // At least one tile's worth.
};

}  // namespace forefetch::codec
