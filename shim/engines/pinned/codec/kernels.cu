// The codec's kernels. `make ptx` turns them into kernels.ptx, which the driver compiles for the
// user's GPU. They use clang's builtins, and so need no CUDA toolkit.
#include "shim/engines/pinned/codec/format.h"

#define FOREFETCH_DEVICE __attribute__((device, always_inline)) inline
#define FOREFETCH_KERNEL extern "C" __attribute__((global, launch_bounds(kBlockThreads)))

namespace forefetch::codec {
namespace {

using Word = std::uint32_t;
template <typename T>
using PerGroup = std::array<T, kGroups>;

constexpr Word kAllLanes = ~0U;
constexpr Word kEachByte = 0x01010101;

struct alignas(8) Pair {
  Word x, y;
};
struct alignas(16) Quad {
  Word x, y, z, w;
};

// Four neighbouring values, taken apart. Each has a byte of `high` and of `low`.
struct Group {
  Word high;
  Word low;
  Pair tails;
};

FOREFETCH_DEVICE Word Lane() { return __nvvm_read_ptx_sreg_tid_x() % kLanes; }
FOREFETCH_DEVICE Word Warp() {
  return (__nvvm_read_ptx_sreg_ctaid_x() * kBlockTiles) + (__nvvm_read_ptx_sreg_tid_x() / kLanes);
}
FOREFETCH_DEVICE Word Select(Word a, Word b, Word bytes) { return __nvvm_prmt(a, b, bytes); }
FOREFETCH_DEVICE Word ByteOf(Word word, Word i) { return (word >> (8 * i)) & 255; }
FOREFETCH_DEVICE Word Add(Word& total, Word amount) {
  return __nvvm_atom_add_gen_i(reinterpret_cast<int*>(&total), amount);
}

template <typename T>
FOREFETCH_DEVICE T* At(const Pages& pages, Word offset) {
  using Global = __attribute__((address_space(1))) T*;
  return (T*)reinterpret_cast<Global>(pages[offset / kPageBytes] + (offset % kPageBytes));
}

FOREFETCH_DEVICE Word WarpSum(Word mine) {
  for (Word lanes = kLanes / 2; lanes > 0; lanes /= 2)
    mine += __nvvm_shfl_sync_bfly_i32(kAllLanes, mine, lanes, kLanes - 1);
  return mine;
}

FOREFETCH_DEVICE Word WarpMax(Word mine) {
  for (Word lanes = kLanes / 2; lanes > 0; lanes /= 2) {
    const Word other = __nvvm_shfl_sync_bfly_i32(kAllLanes, mine, lanes, kLanes - 1);
    mine = other > mine ? other : mine;
  }
  return mine;
}

FOREFETCH_DEVICE Word SumOfLowerLanes(Word mine) {
  Word sum = mine;
  for (Word lanes = 1; lanes < kLanes; lanes *= 2) {
    const Word other = __nvvm_shfl_sync_up_i32(kAllLanes, sum, lanes, 0);
    sum += Lane() >= lanes ? other : 0;
  }
  return sum - mine;
}

// Each of a word's halves.
FOREFETCH_DEVICE Word RotateLeft(Word w) { return (w << 1 & 0xFFFEFFFE) | (w >> 15 & 0x00010001); }
FOREFETCH_DEVICE Word RotateRight(Word w) { return (w >> 1 & 0x7FFF7FFF) | (w << 15 & 0x80008000); }

FOREFETCH_DEVICE Word RawOffset(Layout layout, Word tile, Word group) {
  return (tile * layout.raw_tile_bytes()) +
         (((group * kLanes) + Lane()) * 4 * (2 + layout.tail_bytes));
}

FOREFETCH_DEVICE Group Load(const Job& job, Layout layout, Word tile, Word group) {
  const Word offset = RawOffset(layout, tile, group);
  Pair uppers{};
  Pair tails{};
  if (layout.tail_bytes == 0) {
    uppers = *At<Pair>(job.raw, offset);
  } else {
    const Quad raw = *At<Quad>(job.raw, offset);
    uppers = {Select(raw.x, raw.y, 0x7632), Select(raw.z, raw.w, 0x7632)};
    tails = {Select(raw.x, raw.y, 0x5410), Select(raw.z, raw.w, 0x5410)};
  }
  const Pair leads{RotateLeft(uppers.x), RotateLeft(uppers.y)};
  return {Select(leads.x, leads.y, 0x7531), Select(leads.x, leads.y, 0x6420), tails};
}

FOREFETCH_DEVICE void Store(const Job& job, Word tile, Word group, Group values) {
  const Word offset = RawOffset(job.layout, tile, group);
  const Pair uppers{RotateRight(Select(values.low, values.high, 0x5140)),
                    RotateRight(Select(values.low, values.high, 0x7362))};
  if (job.layout.tail_bytes == 0) {
    *At<Pair>(job.raw, offset) = uppers;
  } else {
    const Pair tails = values.tails;
    *At<Quad>(job.raw, offset) = {
        Select(tails.x, uppers.x, 0x5410), Select(tails.x, uppers.x, 0x7632),
        Select(tails.y, uppers.y, 0x5410), Select(tails.y, uppers.y, 0x7632)};
  }
}

// This lane's parts of a tile's record.
struct Record {
  const Job& job;
  Word tile;

  FOREFETCH_DEVICE Word start() const { return tile * job.layout.record_bytes(); }
  FOREFETCH_DEVICE Word& low(Word group) const {
    return *At<Word>(job.packed, start() + (4 * ((group * kLanes) + Lane())));
  }
  FOREFETCH_DEVICE Word& plane(Word bit) const {
    return *At<Word>(job.packed, start() + kTileValues + (bit * kPlaneBytes) + (4 * Lane()));
  }
  FOREFETCH_DEVICE Pair& tails(Word group) const {
    return *At<Pair>(job.packed,
                     start() + job.layout.tails_at() + (8 * ((group * kLanes) + Lane())));
  }
  FOREFETCH_DEVICE Head& head(Word tiles) const {
    return *At<Head>(job.packed, job.layout.HeadsAt(tiles) + (tile * sizeof(Head)));
  }
};

struct Coding {
  Word base;
  Word escapes;  // The whole tile's.
};

// Reads the tile several times over, from the cache. That keeps the code short, for the driver to
// compile; it runs once for a segment, where unpacking runs in every step.
FOREFETCH_DEVICE Coding ChooseBase(const Job& job, Layout layout, Word tile) {
  Word highest = 0;
#pragma unroll 1
  for (Word group = 0; group < kGroups; ++group) {
    const Word high = Load(job, layout, tile, group).high;
    for (Word i = 0; i < 4; ++i) highest = ByteOf(high, i) > highest ? ByteOf(high, i) : highest;
  }
  highest = WarpMax(highest);
  Coding best{0, ~0U};
#pragma unroll 1
  for (Word outliers = 0; outliers <= Layout::kMostOutliers; ++outliers) {
    const Word base = layout.Base(highest, outliers);
    Word escapes = 0;
#pragma unroll 1
    for (Word group = 0; group < kGroups; ++group) {
      const Word high = Load(job, layout, tile, group).high;
      for (Word i = 0; i < 4; ++i) escapes += ByteOf(high, i) - base >= layout.escape() ? 1 : 0;
    }
    escapes = WarpSum(escapes);
    if (escapes < best.escapes) best = {base, escapes};
  }
  return best;
}

}  // namespace

// Counts the escapes in a sample of the tiles, under the layout that the grid's y gives.
FOREFETCH_KERNEL void forefetch_sample(const Job job) {
  const Word number = __nvvm_read_ptx_sreg_ctaid_y();
  const Layout layout = LayoutNumber(number);
  if (Warp() >= layout.SampledTiles(job.raw_bytes)) return;
  const Word tile = Warp() * kSampleStride;
  const Word escapes = ChooseBase(job, layout, tile).escapes;
  Word fingerprint = 0;
#pragma unroll 1
  for (Word group = 0; group < kGroups; ++group) {
    const Group values = Load(job, layout, tile, group);
    fingerprint += (values.low + (values.high * 0x9E3779B9)) * (RawOffset(layout, tile, group) + 1);
  }
  fingerprint = WarpSum(fingerprint);
  if (Lane() > 0) return;
  Tally& tally = *reinterpret_cast<Tally*>(job.tally);
  Add(tally.sampled_escapes[number], escapes);
  Add(tally.fingerprint, fingerprint);
}

FOREFETCH_KERNEL void forefetch_pack(const Job job) {
  const Layout layout = job.layout;
  const Word tiles = layout.Tiles(job.raw_bytes);
  const Record record{job, Warp()};
  const Coding coding = ChooseBase(job, layout, record.tile);

  std::array<Word, kMostPlanes> planes{};
  Word escapes = 0;
#pragma unroll 1
  for (Word group = 0; group < kGroups; ++group) {
    const Group values = Load(job, layout, record.tile, group);
    Word codes = 0;
    for (Word i = 0; i < 4; ++i) {
      const Word code = ByteOf(values.high, i) - coding.base;
      codes |= (code < layout.escape() ? code : layout.escape()) << (8 * i);
      escapes += code < layout.escape() ? 0 : 1;
    }
    for (Word bit = 0; bit < kMostPlanes; ++bit) planes[bit] |= (codes >> bit & kEachByte) << group;
    record.low(group) = values.low;
    if (layout.tail_bytes > 0) record.tails(group) = values.tails;
  }
  for (Word bit = 0; bit < kMostPlanes; ++bit) {
    if (bit < layout.planes) record.plane(bit) = planes[bit];
  }

  Word first = 0;
  if (Lane() == 0) first = Add(reinterpret_cast<Tally*>(job.tally)->escapes, coding.escapes);
  first = __nvvm_shfl_sync_idx_i32(kAllLanes, first, 0, kLanes - 1);
  const bool fits = first + coding.escapes <= job.escape_room;
  if (Lane() == 0) record.head(tiles) = {fits ? first : 0, coding.base};
  if (!fits) return;
  Word next = layout.EscapesAt(tiles) + first + SumOfLowerLanes(escapes);
#pragma unroll 1
  for (Word group = 0; group < kGroups; ++group) {
    const Word high = Load(job, layout, record.tile, group).high;
    for (Word i = 0; i < 4; ++i) {
      if (ByteOf(high, i) - coding.base >= layout.escape())
        *At<std::uint8_t>(job.packed, next++) = ByteOf(high, i);
    }
  }
}

FOREFETCH_KERNEL void forefetch_unpack(const Job job) {
  const Layout layout = job.layout;
  const Word tiles = layout.Tiles(job.raw_bytes);
  const Record record{job, Warp()};

  // All of these loads are under way at once.
  const Head head = record.head(tiles);
  PerGroup<Word> lows;
  for (Word group = 0; group < kGroups; ++group) lows[group] = record.low(group);
  std::array<Word, kMostPlanes> planes{};
  for (Word bit = 0; bit < kMostPlanes; ++bit) {
    if (bit < layout.planes) planes[bit] = record.plane(bit);
  }

  Word escaped = ~0U;
  for (Word bit = 0; bit < kMostPlanes; ++bit) escaped &= bit < layout.planes ? planes[bit] : ~0U;
  Word next =
      layout.EscapesAt(tiles) + head.first_escape + SumOfLowerLanes(__builtin_popcount(escaped));
  Word differs = 0;
#pragma unroll
  for (Word group = 0; group < kGroups; ++group) {
    Group values{head.base * kEachByte, lows[group], {}};
    for (Word bit = 0; bit < kMostPlanes; ++bit)
      values.high += (planes[bit] >> group & kEachByte) << bit;
#pragma unroll 1
    for (Word left = escaped >> group & kEachByte; left != 0; left &= left - 1) {
      const Word one = left & -left;
      values.high = (values.high & ~(255 * one)) | (*At<std::uint8_t>(job.packed, next++) * one);
    }
    if (layout.tail_bytes > 0) values.tails = record.tails(group);
    if (job.tally == 0) {
      Store(job, record.tile, group, values);
    } else {
      const Group raw = Load(job, layout, record.tile, group);
      differs |= (raw.high ^ values.high) | (raw.low ^ values.low) |
                 (raw.tails.x ^ values.tails.x) | (raw.tails.y ^ values.tails.y);
    }
  }
  if (differs != 0) Add(reinterpret_cast<Tally*>(job.tally)->mismatches, 1);
}

}  // namespace forefetch::codec
