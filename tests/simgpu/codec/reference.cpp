#include "tests/simgpu/codec/reference.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace simgpu::reference {
namespace {

namespace codec = forefetch::codec;
using codec::kGroups;
using codec::kPageBytes;
using codec::kPlaneBytes;
using codec::kTileValues;

template <typename T>
using PerValue = std::array<T, kTileValues>;

struct Tile {
  PerValue<std::uint8_t> high{};
  PerValue<std::uint8_t> low{};
  PerValue<std::uint16_t> tails{};

  bool operator==(const Tile&) const = default;
};

// A tile as its record and its head have it. Byte `4 * lane + i` of a plane holds a bit of that
// value of each group.
struct Coded {
  codec::Head head{};
  std::array<std::array<std::uint8_t, kPlaneBytes>, codec::kMostPlanes> planes{};
};

auto BytesOf(auto& object) { return std::as_writable_bytes(std::span(&object, 1)); }

Tile Load(const Paged& raw, Layout layout, std::uint32_t index) {
  Tile tile;
  PerValue<std::uint16_t> uppers;
  if (layout.tail_bytes == 0) {
    raw.Read(index * layout.raw_tile_bytes(), BytesOf(uppers));
  } else {
    PerValue<std::uint32_t> values;
    raw.Read(index * layout.raw_tile_bytes(), BytesOf(values));
    for (std::size_t i = 0; i < kTileValues; ++i) {
      uppers[i] = values[i] >> 16;
      tile.tails[i] = values[i];
    }
  }
  for (std::size_t i = 0; i < kTileValues; ++i) {
    tile.high[i] = uppers[i] >> 7;
    tile.low[i] = (uppers[i] << 1) | (uppers[i] >> 15);
  }
  return tile;
}

void Store(const Paged& raw, Layout layout, std::uint32_t index, const Tile& tile) {
  PerValue<std::uint16_t> uppers;
  for (std::size_t i = 0; i < kTileValues; ++i)
    uppers[i] = (tile.low[i] << 15) | (tile.high[i] << 7) | (tile.low[i] >> 1);
  if (layout.tail_bytes == 0) return raw.Write(index * layout.raw_tile_bytes(), BytesOf(uppers));
  PerValue<std::uint32_t> values;
  for (std::size_t i = 0; i < kTileValues; ++i)
    values[i] = (std::uint32_t{uppers[i]} << 16) | tile.tails[i];
  raw.Write(index * layout.raw_tile_bytes(), BytesOf(values));
}

// A base leaves room for every code, so what lies below it wraps to an escape.
PerValue<std::uint8_t> Codes(const Tile& tile, Layout layout, std::uint8_t base) {
  const std::uint8_t escape = layout.escape();
  PerValue<std::uint8_t> codes;
  for (std::size_t i = 0; i < kTileValues; ++i)
    codes[i] = std::min<std::uint8_t>(tile.high[i] - base, escape);
  return codes;
}

struct Coding {
  std::uint32_t base;
  std::uint32_t escapes;
};

Coding ChooseBase(const Tile& tile, Layout layout) {
  const std::uint8_t escape = layout.escape();
  std::uint8_t highest = 0;
  for (const std::uint8_t high : tile.high) highest = std::max(highest, high);
  Coding best{0, ~0U};
  for (std::uint32_t outliers = 0; outliers <= Layout::kMostOutliers; ++outliers) {
    const std::uint32_t base = layout.Base(highest, outliers);
    std::uint16_t escapes = 0;
    for (const std::uint8_t code : Codes(tile, layout, base)) escapes += code == escape ? 1 : 0;
    if (escapes < best.escapes) best = {base, escapes};
  }
  return best;
}

// Visits the values that have escaped, in the order in which they are stored.
void ForEachEscape(const Coded& coded, Layout layout, auto visit) {
  for (std::size_t lane = 0; lane < codec::kLanes; ++lane) {
    std::uint32_t escaped = ~0U;
    for (std::size_t bit = 0; bit < layout.planes; ++bit) {
      std::uint32_t word = 0;
      std::memcpy(&word, &coded.planes[bit][4 * lane], sizeof word);
      escaped &= word;
    }
    std::uint32_t in_order = 0;
    for (; escaped != 0; escaped &= escaped - 1) {
      const int at = std::countr_zero(escaped);
      in_order |= 1U << ((4 * (at % kGroups)) + (at / kGroups));
    }
    for (; in_order != 0; in_order &= in_order - 1) {
      const int at = std::countr_zero(in_order);
      visit((at / 4 * kPlaneBytes) + (4 * lane) + (at % 4));
    }
  }
}

// Copies a tile's fixed parts one way or the other.
void Transfer(Layout layout, std::uint32_t tiles, std::uint32_t index, Tile& tile, Coded& coded,
              auto copy) {
  const std::uint32_t record = index * layout.record_bytes();
  copy(record, BytesOf(tile.low));
  copy(record + kTileValues, BytesOf(coded.planes).first(layout.planes * kPlaneBytes));
  copy(record + layout.tails_at(), BytesOf(tile.tails).first(layout.tail_bytes * kTileValues));
  copy(layout.HeadsAt(tiles) + (index * sizeof(codec::Head)), BytesOf(coded.head));
}

Tile Decode(const Paged& packed, Layout layout, std::uint32_t tiles, std::uint32_t index) {
  Tile tile;
  Coded coded;
  Transfer(layout, tiles, index, tile, coded,
           [&](std::uint32_t offset, std::span<std::byte> part) { packed.Read(offset, part); });
  tile.high.fill(coded.head.base);
  for (std::size_t bit = 0; bit < layout.planes; ++bit) {
    const std::uint8_t weight = 1U << bit;
    for (std::size_t group = 0; group < kGroups; ++group) {
      const std::uint8_t mask = 1U << group;
      for (std::size_t i = 0; i < kPlaneBytes; ++i)
        tile.high[(group * kPlaneBytes) + i] += (coded.planes[bit][i] & mask) != 0 ? weight : 0;
    }
  }
  const std::uint32_t first = layout.EscapesAt(tiles) + coded.head.first_escape;
  PerValue<std::uint8_t> escapes{};
  packed.Read(first, BytesOf(escapes).first(std::min(kTileValues, packed.size() - first)));
  ForEachEscape(coded, layout,
                [&, next = 0](std::size_t value) mutable { tile.high[value] = escapes[next++]; });
  return tile;
}

void ForEachRun(std::uint32_t offset, std::size_t size, auto visit) {
  for (std::size_t done = 0, run = 0; done < size; done += run) {
    const std::size_t at = offset + done;
    run = std::min(size - done, kPageBytes - (at % kPageBytes));
    visit(at / kPageBytes, at % kPageBytes, done, run);
  }
}

}  // namespace

Paged::Paged(std::span<std::byte> bytes) {
  for (std::size_t at = 0; at + kPageBytes <= bytes.size(); at += kPageBytes) Append(&bytes[at]);
}

void Paged::Read(std::uint32_t offset, std::span<std::byte> to) const {
  ForEachRun(offset, to.size(), [&](auto page, auto within, auto done, auto run) {
    std::memcpy(&to[done], pages_.at(page) + within, run);
  });
}

void Paged::Write(std::uint32_t offset, std::span<const std::byte> from) const {
  ForEachRun(offset, from.size(), [&](auto page, auto within, auto done, auto run) {
    std::memcpy(pages_.at(page) + within, &from[done], run);
  });
}

void Sample(const Paged& raw, Tally& tally) {
  for (std::uint32_t number = 0; number < codec::kLayouts; ++number) {
    const Layout layout = codec::LayoutNumber(number);
    for (std::uint32_t index = 0; index < layout.Tiles(raw.size()); index += codec::kSampleStride) {
      const Tile tile = Load(raw, layout, index);
      tally.sampled_escapes.at(number) += ChooseBase(tile, layout).escapes;
      for (std::uint32_t i = 0; i < kTileValues; i += 4) {
        std::uint32_t low = 0;
        std::uint32_t high = 0;
        std::memcpy(&low, &tile.low[i], sizeof low);
        std::memcpy(&high, &tile.high[i], sizeof high);
        const std::uint32_t offset = ((index * kTileValues) + i) * (2 + layout.tail_bytes);
        tally.fingerprint += (low + (high * 0x9E3779B9)) * (offset + 1);
      }
    }
  }
}

void Pack(const Paged& packed, const Paged& raw, Layout layout, Tally& tally) {
  const std::uint32_t tiles = layout.Tiles(raw.size());
  for (std::uint32_t index = 0; index < tiles; ++index) {
    Tile tile = Load(raw, layout, index);
    const Coding coding = ChooseBase(tile, layout);
    const bool fits = layout.EscapesAt(tiles) + tally.escapes + coding.escapes <= packed.size();
    Coded coded{{fits ? tally.escapes : 0, coding.base}};
    tally.escapes += coding.escapes;

    const PerValue<std::uint8_t> codes = Codes(tile, layout, coding.base);
    for (std::size_t bit = 0; bit < layout.planes; ++bit) {
      const std::uint8_t weight = 1U << bit;
      for (std::size_t group = 0; group < kGroups; ++group) {
        const std::uint8_t mask = 1U << group;
        for (std::size_t i = 0; i < kPlaneBytes; ++i)
          coded.planes[bit][i] |= (codes[(group * kPlaneBytes) + i] & weight) != 0 ? mask : 0;
      }
    }
    Transfer(layout, tiles, index, tile, coded,
             [&](std::uint32_t offset, std::span<std::byte> part) { packed.Write(offset, part); });
    if (!fits) continue;
    PerValue<std::uint8_t> escapes{};
    ForEachEscape(coded, layout,
                  [&, next = 0](std::size_t value) mutable { escapes[next++] = tile.high[value]; });
    packed.Write(layout.EscapesAt(tiles) + coded.head.first_escape,
                 BytesOf(escapes).first(coding.escapes));
  }
}

void Unpack(const Paged& raw, const Paged& packed, Layout layout) {
  const std::uint32_t tiles = layout.Tiles(raw.size());
  for (std::uint32_t index = 0; index < tiles; ++index)
    Store(raw, layout, index, Decode(packed, layout, tiles, index));
}

void Compare(const Paged& raw, const Paged& packed, Layout layout, Tally& tally) {
  const std::uint32_t tiles = layout.Tiles(raw.size());
  for (std::uint32_t index = 0; index < tiles; ++index)
    tally.mismatches += Decode(packed, layout, tiles, index) == Load(raw, layout, index) ? 0 : 1;
}

}  // namespace simgpu::reference
