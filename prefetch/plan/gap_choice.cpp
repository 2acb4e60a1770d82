#include "prefetch/plan/gap_choice.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <queue>
#include <span>
#include <tuple>

namespace forefetch {
namespace {

using Gap = Timeline::Gap;

// A dead unit leaves before any other, if it stays away for about an eighth of the cycle or more.
constexpr int kBriefestBlank = 3;

// Reorders `units`, given in order of first use, so that the bytes of every prefix are spread
// evenly over the cycle: each half of the time span is ordered so, and the halves are merged by
// drawing from the one that has given less.
void Interleave(const Timeline& timeline, std::span<std::size_t> units, double from, double to) {
  if (units.size() < 2 || to - from < 1e-9) return;
  const double middle = (from + to) / 2;
  const auto split = std::ranges::partition_point(units, [&](std::size_t unit) {
    return timeline.elapsed[timeline.units[unit].ticks.front()] < middle;
  });
  Interleave(timeline, {units.begin(), split}, from, middle);
  Interleave(timeline, {split, units.end()}, middle, to);

  std::vector<std::pair<Bytes, std::size_t>> keyed;
  for (const auto half : {std::span(units.begin(), split), std::span(split, units.end())}) {
    Bytes given = 0;
    for (const std::size_t unit : half) {
      keyed.emplace_back(given + (timeline.units[unit].size / 2), unit);
      given += timeline.units[unit].size;
    }
  }
  std::ranges::inplace_merge(keyed, keyed.begin() + (split - units.begin()));
  std::ranges::transform(keyed, units.begin(), [](const auto& pair) { return pair.second; });
}

// Drops the gaps that later choices made needless, last chosen first.
GapChoice Prune(const Timeline& timeline, const GapChoice& chosen, LevelTree& excess) {
  GapChoice kept;
  for (auto it = chosen.rbegin(); it != chosen.rend(); ++it) {
    const Gap& gap = timeline.gaps[*it];
    if (excess.Max(gap.leaves, gap.next_use) + gap.size <= 0) {
      excess.Add(gap.leaves, gap.next_use, gap.size);
    } else {
      kept.push_back(*it);
    }
  }
  return kept;
}

// The fetches that fall due in each stretch of the cycle's time, less what the link carries in it.
class LinkLoad {
 public:
  LinkLoad(const Timeline& timeline, double bytes_per_cycle) : timeline_(timeline) {
    backlog_.fill(-bytes_per_cycle / kStretches);
  }

  // Adds the gap's fetch, unless the link would then fall more than `slack` behind.
  bool Admit(const Gap& gap, double slack) {
    if (gap.blank) return true;
    const auto at = std::min(
        static_cast<std::size_t>(timeline_.elapsed[gap.next_use % timeline_.length] * kStretches),
        kStretches - 1);
    backlog_[at] += static_cast<double>(gap.size);
    double behind = 0;
    for (std::size_t i = 0; i < 3 * kStretches && behind <= slack; ++i)
      behind = std::max(behind + backlog_[i % kStretches], 0.0);
    if (behind <= slack) return true;
    backlog_[at] -= static_cast<double>(gap.size);
    return false;
  }

 private:
  static constexpr std::size_t kStretches = 256;

  const Timeline& timeline_;
  std::array<double, kStretches> backlog_{};
};

// Takes, in order, the gaps that lessen the excess and that `admit` accepts.
void Take(const Timeline& timeline, std::span<const std::size_t> order, LevelTree& excess,
          GapChoice& chosen, auto admit) {
  for (const std::size_t index : order) {
    if (excess.Max() <= 0) break;
    const Gap& gap = timeline.gaps[index];
    if (excess.Max(gap.leaves, gap.next_use) <= 0 || !admit(index)) continue;
    excess.Add(gap.leaves, gap.next_use, -gap.size);
    chosen.push_back(index);
  }
}

}  // namespace

SpreadChooser::SpreadChooser(const Timeline& timeline, Bytes largest,
                             const absl::flat_hash_set<UnitId>& preferred,
                             const absl::flat_hash_set<UnitId>& avoided)
    : timeline_(timeline), order_(timeline.gaps.size()) {
  std::vector<std::size_t> units(timeline.units.size());
  std::iota(units.begin(), units.end(), 0);
  // Only units with a long gap are likely to be taken, so only they are balanced.
  std::vector<Tick> longest(units.size());
  for (const Gap& gap : timeline.gaps) {
    longest[gap.unit] = std::max(longest[gap.unit], gap.next_use - gap.last_use);
  }
  const auto length_class = [&](Tick ticks) {
    return static_cast<int>(std::ceil(std::log2(0.7 * static_cast<double>(timeline.length) /
                                                static_cast<double>(std::max<Tick>(ticks, 1)))));
  };
  const auto group = [&](std::size_t unit) {
    const Timeline::Unit& self = timeline.units[unit];
    const int reluctance = self.size > largest || avoided.contains(self.id) ? 2 : 1;
    return std::pair(length_class(longest[unit]), preferred.contains(self.id) ? 0 : reluctance);
  };
  std::ranges::stable_sort(units, {}, group);
  for (auto begin = units.begin(); begin != units.end();) {
    const auto end = std::ranges::upper_bound(begin, units.end(), group(*begin), {}, group);
    Interleave(timeline, {begin, end}, 0, 1);
    begin = end;
  }
  std::vector<std::size_t> rank(units.size());
  for (std::size_t i = 0; i < units.size(); ++i) rank[units[i]] = i;

  std::vector<std::tuple<int, int, std::size_t>> keys;
  keys.reserve(order_.size());
  for (const Gap& gap : timeline.gaps) {
    const int brevity = length_class(gap.next_use - gap.last_use);
    keys.emplace_back(
        gap.blank && brevity <= kBriefestBlank ? -kBriefestBlank + brevity - 2 : brevity,
        group(gap.unit).second, rank[gap.unit]);
  }
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, {}, [&](std::size_t gap) { return keys[gap]; });
}

GapChoice SpreadChooser::Choose(std::int64_t allowance) const {
  LevelTree excess = timeline_.Excess(allowance);
  GapChoice chosen;
  Take(timeline_, order_, excess, chosen, [](std::size_t) { return true; });
  return Prune(timeline_, chosen, excess);
}

GapChoice SpreadChooser::ChoosePaced(std::int64_t allowance, double bytes_per_cycle,
                                     Bytes slack) const {
  LevelTree excess = timeline_.Excess(allowance);
  LinkLoad load(timeline_, bytes_per_cycle);
  GapChoice chosen;
  std::vector<bool> taken(timeline_.gaps.size());
  Take(timeline_, order_, excess, chosen, [&](std::size_t index) {
    const Gap& gap = timeline_.gaps[index];
    const double away = timeline_.ElapsedAt(gap.next_use) - timeline_.ElapsedAt(gap.leaves);
    taken[index] = away * bytes_per_cycle >= static_cast<double>(2 * (slack + gap.size)) &&
                   load.Admit(gap, static_cast<double>(slack));
    return static_cast<bool>(taken[index]);
  });
  Take(timeline_, order_, excess, chosen, [&](std::size_t index) { return !taken[index]; });
  return Prune(timeline_, chosen, excess);
}

GapChoice ChooseFurthest(const Timeline& timeline, std::int64_t allowance) {
  const std::vector<Gap>& gaps = timeline.gaps;
  const auto start_of = [&](const Gap& gap) { return gap.leaves % timeline.length; };
  const auto end_of = [&](const Gap& gap) { return start_of(gap) + gap.next_use - gap.leaves; };

  std::priority_queue<std::tuple<bool, Tick, std::size_t>> open;
  const auto offer = [&](std::size_t i, Tick end) {
    const bool free =
        gaps[i].blank && (gaps[i].next_use - gaps[i].leaves) << kBriefestBlank >= timeline.length;
    open.emplace(free, end, i);
  };
  for (std::size_t i = 0; i < gaps.size(); ++i) {
    if (end_of(gaps[i]) > timeline.length) offer(i, end_of(gaps[i]) - timeline.length);
  }
  LevelTree excess = timeline.Excess(allowance);
  std::vector<bool> taken(gaps.size());
  GapChoice chosen;
  std::size_t next = 0;
  for (Tick tick = 0; tick < timeline.length; ++tick) {
    for (; next < gaps.size() && start_of(gaps[next]) == tick; ++next) {
      offer(next, end_of(gaps[next]));
    }
    while (!open.empty() && excess.Max(tick, tick + 1) > 0) {
      const auto [free, end, index] = open.top();
      open.pop();
      if (taken[index] || end <= tick) continue;
      taken[index] = true;
      excess.Add(gaps[index].leaves, gaps[index].next_use, -gaps[index].size);
      chosen.push_back(index);
    }
  }
  std::ranges::stable_sort(chosen, std::greater{}, [&](std::size_t index) {
    return gaps[index].next_use - gaps[index].leaves;
  });
  return Prune(timeline, chosen, excess);
}

}  // namespace forefetch
