#include "prefetch/plan/timeline.h"

#include <algorithm>
#include <iterator>
#include <numeric>

#include "absl/container/btree_set.h"

namespace forefetch {
namespace {

// What a launch costs however little it reads, as the bytes that a GPU reads in that time.
constexpr double kLaunchBytes = 8e6;
// A unit waits on the card for its death, for up to this share of its gap.
constexpr Tick kWaitsPerGap = 8;

Tick NextUse(const Timeline::Unit& unit, Tick after, Tick length) {
  const Tick lap = after / length * length;
  const auto it = std::ranges::upper_bound(unit.ticks, after - lap);
  return lap + (it != unit.ticks.end() ? *it : unit.ticks.front() + length);
}

}  // namespace

Timeline::Timeline(const Cycle& cycle, Tick grace, const absl::flat_hash_set<UnitId>& excluded)
    : length(cycle.length), work(cycle.length, kLaunchBytes), elapsed(cycle.length) {
  absl::flat_hash_map<UnitId, std::size_t> index;
  absl::flat_hash_map<UnitId, std::vector<Tick>> frees;
  absl::flat_hash_map<std::pair<UnitId, Tick>, Tick> dead_for;
  for (const Use& use : cycle.uses) {
    measured_ns += use.ns;
    if (use.blank()) dead_for[{use.unit, use.tick}] = use.dead_for;
    if (use.evidence == Evidence::kFree) frees[use.unit].push_back(use.tick);
    if (!use.touches_memory() || excluded.contains(use.unit)) continue;
    const auto [it, added] = index.try_emplace(use.unit, units.size());
    if (added) units.push_back({use.unit, use.size, {}});
    std::vector<Tick>& ticks = units[it->second].ticks;
    if (added || ticks.back() != use.tick) ticks.push_back(use.tick);
  }

  for (std::size_t u = 0; u < units.size(); ++u) {
    const Unit& unit = units[u];
    const Unit ends{unit.id, 0, frees[unit.id]};
    for (const Tick tick : unit.ticks) {
      const Tick next = NextUse(unit, tick, length);
      // A unit named again at once is scratch, or holds several tensors: each launch reads a part.
      work[tick] += static_cast<double>(unit.size) / (next - tick > length / 16 ? 1 : 4);
      Gap gap{u, static_cast<std::int64_t>(unit.size), tick, tick + 1 + grace, next};
      // Until its death is reported, it would have to be written back like any other.
      if (const auto dead = dead_for.find({unit.id, next % length}); dead != dead_for.end()) {
        const Tick died = next + 1 - dead->second;
        gap.blank = died - tick <= 1 + grace + ((next - tick) / kWaitsPerGap);
        if (gap.blank) gap.leaves = std::max(gap.leaves, died + 1);
      }
      // A free carries the tick of the launch that follows it.
      if (const Tick end = ends.ticks.empty() ? kNever : NextUse(ends, tick, length); end <= next) {
        gap.leaves = end;
        freed.push_back(gap);
      } else if (gap.leaves < next) {
        gaps.push_back(gap);
      }
    }
  }
  std::ranges::stable_sort(gaps, {}, [this](const Gap& gap) { return gap.leaves % length; });

  if (measured_ns > 0) {
    std::ranges::fill(work, 0);
    for (const Use& use : cycle.uses) work[use.tick] += use.ns;
  }
  const double total = std::reduce(work.begin(), work.end());
  for (double& share : work) share /= total;
  std::exclusive_scan(work.begin(), work.end(), elapsed.begin(), 0.0);
}

LevelTree Timeline::Excess(std::int64_t allowance, int laps) const {
  std::int64_t total = 0;
  for (const Unit& unit : units) total += static_cast<std::int64_t>(unit.size);
  LevelTree levels(length * laps, total - allowance);
  for (Tick lap = 0; lap < laps * length; lap += length) {
    for (const Gap& gap : freed) levels.Add(lap + gap.leaves, lap + gap.next_use, -gap.size);
  }
  return levels;
}

Bytes FurthestNextUseBytes(const Cycle& cycle, Bytes capacity) {
  constexpr Tick kWarmLaps = 2;
  constexpr Tick kCountedLaps = 3;
  const Timeline timeline(cycle, 0);
  absl::flat_hash_map<UnitId, const Timeline::Unit*> units;
  for (const Timeline::Unit& unit : timeline.units) units[unit.id] = &unit;

  absl::flat_hash_map<UnitId, Tick> next_use;  // Of the units on the card.
  absl::btree_set<std::pair<Tick, UnitId>> by_next_use;
  absl::flat_hash_set<UnitId> blank;
  Bytes held = 0;
  Bytes fetched = 0;
  const auto remove = [&](UnitId unit) {
    const auto node = next_use.extract(unit);
    if (node.empty()) return false;
    by_next_use.erase({node.mapped(), unit});
    held -= units[unit]->size;
    return true;
  };
  for (Tick lap = 0; lap < kWarmLaps + kCountedLaps; ++lap) {
    for (const Use& use : cycle.uses) {
      if (use.evidence == Evidence::kSignature) continue;
      const bool was_held = remove(use.unit);
      if (use.evidence == Evidence::kFree) {
        blank.insert(use.unit);
        continue;
      }
      if (blank.erase(use.unit) == 0 && !was_held && lap >= kWarmLaps) fetched += use.size;
      while (held + use.size > capacity && held > 0) remove(std::prev(by_next_use.end())->second);
      const Tick next = NextUse(*units[use.unit], (lap * cycle.length) + use.tick, cycle.length);
      next_use[use.unit] = next;
      by_next_use.emplace(next, use.unit);
      held += use.size;
    }
  }
  return fetched / kCountedLaps;
}

}  // namespace forefetch
