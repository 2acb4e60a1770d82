// What a policy knows of packing: the forms that a unit can take while it is away, and their sizes.
#pragma once

#include <algorithm>

#include "prefetch/model/use.h"

namespace forefetch {

enum class Form : std::uint8_t { kRaw, kPackedOnHost, kPackedOnCard };

constexpr bool WorthPacking(Bytes stored, Bytes raw) { return stored <= raw - (raw / 10); }

// A unit that samples have shown to pack well.
struct Packable {
  Bytes stored = 0;     // What crosses the link.
  Bytes footprint = 0;  // The room that it takes, in whole pages.
  Bytes largest = 0;    // The footprint of its largest segment.
  Tick unchanged_for = kNever;
  bool has_changed = false;

  // For a unit of several segments.
  void Add(const Packable& segment) {
    stored += segment.stored;
    footprint += segment.footprint;
    largest = std::max(largest, segment.largest);
    unchanged_for = std::min(unchanged_for, segment.unchanged_for);
    has_changed |= segment.has_changed;
  }
  // Whether it is likely to stay as it is through a cycle of that length.
  bool Steady(Tick cycle) const {
    return unchanged_for >= (has_changed ? 2 * cycle : cycle - (cycle / 5));
  }
};
using Packables = absl::flat_hash_map<UnitId, Packable>;

// The device memory in which packed segments arrive from the host and wait to be unpacked.
constexpr Bytes StagingRoom(Bytes largest, Bytes capacity) {
  constexpr Bytes kSegments = 3;
  return largest == 0 ? 0 : largest * std::clamp<Bytes>(capacity / 16 / largest, 2, kSegments);
}

}  // namespace forefetch
