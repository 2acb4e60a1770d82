#include "prefetch/plan/planner.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "prefetch/learn/cycle_finder.h"
#include "prefetch/plan/packed_choice.h"
#include "prefetch/plan/schedule.h"
#include "prefetch/plan/timeline.h"

namespace forefetch {
namespace {

using Gap = Timeline::Gap;

// Slack to try, in typical units.
constexpr std::array kSlacks = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 9.0};
// Traffic that slack may add to the least that any choice moves.
constexpr double kExtraTraffic = 0.13;
// The predicted time that is worth losing to keep the streamed units as they are.
constexpr double kKeepBonus = 0.04;
// Of the link's time, the share that a paced choice fills, and the slack that is tried for one.
constexpr double kPacedShare = 0.9;
constexpr double kLeastPacedSlack = 2;
constexpr double kMostPacedSlack = 4;
// A gain of less than this share is no reason to plan again.
constexpr double kLeastGain = 0.03;

absl::flat_hash_set<UnitId> ChooseFar(Plan& plan, const Costs& costs, const FarTimes& far_times,
                                      const absl::flat_hash_set<UnitId>& far_now) {
  struct Reads {
    Bytes size = 0;
    double ns = 0;
    bool large = false;
  };
  absl::flat_hash_map<UnitId, Reads> reads;
  for (const Use& use : plan.cycle.uses) {
    if (!use.touches_memory()) continue;
    Reads& unit = reads[use.unit];
    unit.size = use.size;
    const bool large = use.far_key().second >= kSmallestSparse;
    unit.large |= large;
    if (use.evidence == Evidence::kDoubtful) continue;
    const auto time = large ? far_times.find(use.far_key()) : far_times.end();
    unit.ns += time != far_times.end() ? time->second * use.far_share()
                                       : std::numeric_limits<double>::infinity();
  }
  std::vector<std::tuple<bool, double, UnitId>> sparse;
  for (const auto& [id, unit] : reads) {
    const double share = unit.ns * costs.link_bytes_per_ns / static_cast<double>(unit.size);
    if (unit.large && share < kSparseShare) sparse.emplace_back(!far_now.contains(id), share, id);
  }
  std::ranges::sort(sparse);

  absl::flat_hash_set<UnitId> far;
  Bytes near = WorkingSet(plan.cycle);
  for (const auto& [must_move, share, id] : sparse) {
    if (near <= plan.capacity) break;
    far.insert(id);
    near -= reads[id].size;
    plan.units.push_back({id, reads[id].size, Placement::kFar, reads[id].ns});
  }
  return far;
}

struct Option {
  GapChoice gaps;
  Bytes slack = 0;
  bool conservative = false;
  Bytes bytes = 0;   // Fetched in a cycle.
  Bytes copies = 0;  // Of the units that it streams.
};

std::vector<Option> Options(const Timeline& timeline, Bytes capacity, double hidden_bytes,
                            const absl::flat_hash_set<UnitId>& streamed_now) {
  std::vector<Bytes> sizes(timeline.units.size());
  std::ranges::transform(timeline.units, sizes.begin(), &Timeline::Unit::size);
  const Bytes typical = TypicalSize(std::move(sizes));
  // Units of one size take over each other's memory as it is.
  absl::flat_hash_set<UnitId> alike;
  for (const Timeline::Unit& unit : timeline.units) {
    if (unit.size == typical) alike.insert(unit.id);
  }
  const std::array choosers = {SpreadChooser(timeline, typical + (typical / 2)),
                               SpreadChooser(timeline, typical - 1),
                               SpreadChooser(timeline, typical + (typical / 2), alike)};
  const SpreadChooser conservative(timeline, typical + (typical / 2), streamed_now);
  std::vector<Option> options;
  for (const double units : kSlacks) {
    const auto slack = static_cast<Bytes>(units * static_cast<double>(typical));
    if (slack > capacity / 2) break;
    const auto allowance = static_cast<std::int64_t>(capacity - slack);
    for (const SpreadChooser& chooser : choosers)
      options.push_back({chooser.Choose(allowance), slack});
    if (!streamed_now.empty()) options.push_back({conservative.Choose(allowance), slack, true});
    options.push_back({ChooseFurthest(timeline, allowance), slack});
    if (hidden_bytes > 0 && units >= kLeastPacedSlack && units <= kMostPacedSlack)
      options.push_back(
          {conservative.ChoosePaced(allowance, kPacedShare * hidden_bytes, slack), slack});
  }
  for (Option& option : options) {
    absl::flat_hash_set<std::size_t> units;
    for (const std::size_t index : option.gaps) {
      const Gap& gap = timeline.gaps[index];
      if (gap.blank) continue;
      option.bytes += gap.size;
      option.copies += units.insert(gap.unit).second ? gap.size : 0;
    }
  }
  return options;
}

// Leaves the options that move little more than the least. One may move more if that is what moves
// already, or if it is hidden behind the kernels and needs about no more host memory.
void KeepModest(std::vector<Option>& options, const Timeline& timeline, double hidden_bytes,
                const Costs& costs, const Incumbents& incumbents) {
  const Option leanest = std::ranges::min(options, {}, &Option::bytes);
  Bytes streamed_now = 0;
  for (const Timeline::Unit& unit : timeline.units)
    streamed_now += incumbents.streamed.contains(unit.id) ? unit.size : 0;
  const auto within = [](Bytes bytes, Bytes base) {
    return static_cast<double>(bytes) <= (1 + kExtraTraffic) * static_cast<double>(base);
  };
  std::erase_if(options, [&](const Option& option) {
    const bool hidden =
        static_cast<double>(option.bytes) <= hidden_bytes && !within(option.bytes, option.copies) &&
        within(option.copies, std::max(leanest.copies + option.slack, costs.pinned.value_or(0)));
    const bool as_now = hidden_bytes > 0 && option.conservative && option.bytes <= streamed_now;
    return !within(option.bytes, leanest.bytes) && !hidden && !as_now;
  });
}

void TakeBest(Plan& plan, const Timeline& timeline, std::span<const Option> options,
              const Costs& costs, const Incumbents& incumbents) {
  const Bytes least = std::ranges::min_element(options, {}, &Option::bytes)->bytes;
  Price best;
  Price fastest;
  for (const Option& option : options) {
    auto absences = Schedule(timeline, option.gaps, static_cast<std::int64_t>(plan.capacity));
    Price price = PriceOf(timeline, absences, least, costs, incumbents);
    if (option.conservative) price.lap *= 1 - kKeepBonus;
    if (price.lap < fastest.lap) fastest = price;
    if (incumbents.Total(price) >= incumbents.Total(best)) continue;
    best = price;
    plan.absences = std::move(absences);
    plan.slack = option.slack;
  }
  if (fastest.lap < (1 - kLeastGain) * best.lap)
    plan.laps_until_review = incumbents.LapsUntilItPays(fastest, best);
}

void Summarise(const Timeline& timeline, Plan& plan) {
  absl::flat_hash_map<UnitId, Form> streamed;
  for (const Plan::Absence& absence : plan.absences) {
    streamed[absence.unit] = absence.form;
    plan.bytes_per_cycle += absence.traffic();
    plan.restored_per_cycle += absence.blank ? 0 : absence.size;
  }
  for (const Timeline::Unit& unit : timeline.units) {
    const auto it = streamed.find(unit.id);
    plan.units.push_back(it == streamed.end()
                             ? Plan::Unit{unit.id, unit.size, Placement::kResident}
                             : Plan::Unit{unit.id, unit.size, Placement::kStreamed, 0, it->second});
  }
}

}  // namespace

Plan MakePlan(Cycle cycle, Bytes capacity, const Costs& costs, const FarTimes& far_times,
              const Incumbents& incumbents, const Packables& packables) {
  Plan plan;
  plan.cycle = std::move(cycle);
  plan.capacity = capacity;
  const Timeline timeline(plan.cycle, costs.grace,
                          ChooseFar(plan, costs, far_times, incumbents.far));

  const double hidden_bytes = timeline.measured_ns * costs.link_bytes_per_ns;
  std::vector<Option> options = Options(timeline, capacity, hidden_bytes, incumbents.streamed);
  if (std::ranges::none_of(options, [](const Option& option) { return option.gaps.empty(); })) {
    KeepModest(options, timeline, hidden_bytes, costs, incumbents);
    TakeBest(plan, timeline, options, costs, incumbents);
    ConsiderPacking(plan, timeline, costs, packables, incumbents);
  }
  Summarise(timeline, plan);
  plan.possible_saving = PossibleSaving(plan, packables);
  return plan;
}

Plan PlanInOrder(Cycle cycle, Bytes capacity) {
  Plan plan{std::move(cycle), capacity};
  const Timeline timeline(plan.cycle, 0);
  GapChoice long_gaps;
  for (std::size_t i = 0; i < timeline.gaps.size(); ++i) {
    const Gap& gap = timeline.gaps[i];
    if (gap.next_use - gap.last_use > timeline.length / 8) long_gaps.push_back(i);
  }
  plan.slack = capacity / 2;
  plan.absences = Schedule(timeline, long_gaps, static_cast<std::int64_t>(plan.slack));
  Summarise(timeline, plan);
  return plan;
}

}  // namespace forefetch
