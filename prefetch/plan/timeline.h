// A cycle seen by unit: when each is used, and the gaps in which it could be off the card.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "prefetch/model/use.h"
#include "prefetch/plan/level_tree.h"

namespace forefetch {

struct Timeline {
  struct Unit {
    UnitId id;
    Bytes size;
    std::vector<Tick> ticks;  // Ascending and distinct.
  };

  // The unit needs no room in [leaves, next_use). Those two may lie beyond the cycle's end.
  struct Gap {
    std::size_t unit;
    std::int64_t size;
    Tick last_use;
    Tick leaves;
    Tick next_use;
    bool blank = false;  // The unit is dead by then.
  };

  // Leaves out the units in `excluded`.
  Timeline(const Cycle& cycle, Tick grace, const absl::flat_hash_set<UnitId>& excluded = {});

  // The bytes on the card at each tick, less `allowance`, when nothing is evicted.
  LevelTree Excess(std::int64_t allowance, int laps = 1) const;

  // In cycles, for a tick that may lie in a later lap.
  double ElapsedAt(Tick tick) const {
    const Tick laps = tick / length;
    return static_cast<double>(laps) + elapsed[tick % length];
  }

  Tick length;
  std::vector<Unit> units;  // In order of first use.
  std::vector<Gap> gaps;    // In order of `leaves`, modulo the cycle.
  std::vector<Gap> freed;   // Gaps in which the unit does not exist, so leaving costs nothing.

  // Each launch's share of the GPU's time. Where that was not measured, a launch is taken to last
  // about as long as the memory that it names is large. `elapsed[t]` sums the launches before t.
  std::vector<double> work;
  std::vector<double> elapsed;
  double measured_ns = 0;  // Of the whole cycle, or 0.
};

// The bytes that furthest-next-use eviction fetches in one steady repetition: the floor.
Bytes FurthestNextUseBytes(const Cycle& cycle, Bytes capacity);

}  // namespace forefetch
