#include "prefetch/plan/schedule.h"

#include <algorithm>

namespace forefetch {

using Gap = Timeline::Gap;

std::vector<Plan::Absence> Schedule(const Timeline& timeline, GapChoice chosen,
                                    std::int64_t capacity) {
  constexpr int kLaps = 4;
  const Tick length = timeline.length;
  std::ranges::sort(chosen, {}, [&](std::size_t index) {
    return std::pair(timeline.gaps[index].next_use % length, index);
  });
  LevelTree unrolled = timeline.Excess(capacity, kLaps);
  LevelTree circular = timeline.Excess(capacity);
  for (const std::size_t index : chosen) {
    const Gap& gap = timeline.gaps[index];
    circular.Add(gap.leaves, gap.next_use, -gap.size);
    for (Tick lap = 0; lap < kLaps * length; lap += length) {
      unrolled.Add(lap + gap.leaves, lap + gap.next_use, -gap.size);
    }
  }

  // On a circle the first fetch would take all the room, so the leads are found on a line of laps.
  std::vector<Tick> leads(chosen.size());
  Tick previous = length;
  for (Tick lap = length; lap < kLaps * length; lap += length) {
    for (std::size_t i = 0; i < chosen.size(); ++i) {
      const Gap& gap = timeline.gaps[chosen[i]];
      const Tick due = lap + (gap.next_use % length);
      previous = unrolled.ClearSince(std::max(previous, due - length), due, -gap.size);
      leads[i] = std::min(due - previous, gap.next_use - gap.leaves);
      unrolled.Add(due - leads[i], due, gap.size);
    }
  }

  std::vector<Plan::Absence> absences;
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    const Gap& gap = timeline.gaps[chosen[i]];
    const Tick start = circular.ClearSince(gap.next_use - leads[i], gap.next_use, -gap.size);
    circular.Add(start, gap.next_use, gap.size);
    if (start == gap.leaves) continue;  // There is room for it to stay.
    const Tick evict_after = gap.blank ? gap.leaves - 1 : gap.last_use;
    const Tick lap = evict_after / length * length;
    absences.push_back({timeline.units[gap.unit].id, static_cast<Bytes>(gap.size),
                        evict_after % length, start - 1 - lap, gap.next_use - lap, gap.blank});
  }
  return absences;
}

}  // namespace forefetch
