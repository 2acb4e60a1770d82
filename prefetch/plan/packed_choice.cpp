#include "prefetch/plan/packed_choice.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

#include "prefetch/plan/schedule.h"

namespace forefetch {
namespace {

// Packing is tried only where moves lengthen the lap by this share, and taken only if it then
// shortens it by that one.
constexpr double kLeastDelay = 0.1;
constexpr double kLeastGain = 0.05;
// What is packed stays so when its plan ends, and serves whatever the program does next.
constexpr double kLivesOfAForm = 4;
// In typical units. With less than two, a stale pointer's miss displaces what is needed next.
constexpr double kFirstSlack = 3;
constexpr std::array kOtherSlacks = {2.0, 4.0, 6.0};
// The room for packed units is tried in this many steps, and then in ever finer ones.
constexpr Bytes kSteps = 6;
constexpr int kRefinements = 2;

struct Choice {
  Bytes slack = 0;
  Bytes card_room = 0;  // Offered to packed units.
  Bytes packed_on_card = 0;
  Bytes staging = 0;
  std::vector<Plan::Absence> absences{};
  Price price{};
};

// By unit of the timeline. Null for those that do not pack, change, die or are freed.
std::vector<const Packable*> Candidates(const Timeline& timeline, const Packables& packables) {
  std::vector<const Packable*> candidates;
  for (const Timeline::Unit& unit : timeline.units) {
    const auto it = packables.find(unit.id);
    const bool steady = it != packables.end() && it->second.Steady(timeline.length);
    candidates.push_back(steady ? &it->second : nullptr);
  }
  for (const Timeline::Gap& gap : timeline.gaps) {
    if (gap.blank) candidates[gap.unit] = nullptr;
  }
  for (const Timeline::Gap& gap : timeline.freed) candidates[gap.unit] = nullptr;
  return candidates;
}

class Search {
 public:
  Search(const Timeline& timeline, Bytes capacity, const Costs& costs, const Packables& packables,
         const Incumbents& incumbents)
      : timeline_(timeline),
        capacity_(capacity),
        costs_(costs),
        incumbents_(incumbents),
        candidates_(Candidates(timeline, packables)) {
    std::vector<Bytes> sizes;
    for (std::size_t unit = 0; unit < candidates_.size(); ++unit) {
      if (candidates_[unit] == nullptr) continue;
      sizes.push_back(timeline.units[unit].size);
      largest_ = std::max(largest_, candidates_[unit]->largest);
    }
    typical_ = TypicalSize(std::move(sizes));
  }

  // Its lap is infinite if there is none.
  Choice Best() {
    if (largest_ == 0) return {};
    // Units of one size take over each other's memory as it is.
    absl::flat_hash_set<UnitId> alike;
    absl::flat_hash_set<UnitId> raw;
    for (std::size_t unit = 0; unit < candidates_.size(); ++unit) {
      if (candidates_[unit] == nullptr) {
        raw.insert(timeline_.units[unit].id);
      } else if (timeline_.units[unit].size == typical_) {
        alike.insert(timeline_.units[unit].id);
      }
    }
    const SpreadChooser chooser(timeline_, typical_ + (typical_ / 2), alike, raw);

    const Bytes slack = SlackOf(kFirstSlack);
    const Bytes most = Minus(capacity_, slack + StagingRoom(largest_, capacity_) + (2 * typical_));
    for (Bytes step = 0; step <= kSteps; ++step) Try(chooser, slack, most * step / kSteps);
    Bytes stride = most / kSteps;
    for (int i = 0; i < kRefinements; ++i) {
      const Bytes centre = best_.card_room;
      stride /= 2;
      if (centre >= stride) Try(chooser, slack, centre - stride);
      Try(chooser, slack, centre + stride);
    }
    const Bytes card_room = best_.card_room;
    for (const double units : kOtherSlacks) Try(chooser, SlackOf(units), card_room);
    return std::move(best_);
  }

 private:
  Bytes SlackOf(double units) const {
    return std::min(static_cast<Bytes>(units * static_cast<double>(typical_)), capacity_ / 3);
  }

  // `gaps` has the last chosen first, and every prefix of the choice is spread evenly. So the card
  // takes from the front, and leaves the link evenly busy.
  std::vector<Form> Forms(const GapChoice& gaps, Bytes card_room) const {
    std::vector<Form> forms(candidates_.size(), Form::kRaw);
    std::vector<std::size_t> units;
    for (const std::size_t index : gaps) {
      const std::size_t unit = timeline_.gaps[index].unit;
      if (candidates_[unit] != nullptr &&
          std::exchange(forms[unit], Form::kPackedOnHost) == Form::kRaw) {
        units.push_back(unit);
      }
    }
    // Whole pages waste more of a small unit's gain.
    std::ranges::stable_sort(units, {}, [&](std::size_t unit) {
      const Timeline::Unit& self = timeline_.units[unit];
      return std::pair(32 * candidates_[unit]->footprint / self.size,
                       incumbents_.FormOf(self.id) != Form::kPackedOnCard);
    });
    for (const std::size_t unit : units) {
      const Bytes footprint = candidates_[unit]->footprint;
      if (footprint > card_room || footprint >= timeline_.units[unit].size) continue;
      card_room -= footprint;
      forms[unit] = Form::kPackedOnCard;
    }
    return forms;
  }

  bool Fits(const GapChoice& gaps, std::int64_t room) const {
    LevelTree excess = timeline_.Excess(room);
    for (const std::size_t index : gaps) {
      const Timeline::Gap& gap = timeline_.gaps[index];
      excess.Add(gap.leaves, gap.next_use, -gap.size);
    }
    return excess.Max() <= 0;
  }

  void Try(const SpreadChooser& chooser, Bytes slack, Bytes card_room) {
    const Bytes set_aside = slack + card_room + StagingRoom(largest_, capacity_);
    if (set_aside >= capacity_) return;
    const GapChoice gaps = chooser.Choose(static_cast<std::int64_t>(capacity_ - set_aside));
    const std::vector<Form> forms = Forms(gaps, card_room);

    Choice choice{slack, card_room};
    absl::flat_hash_map<UnitId, std::size_t> packed;
    for (std::size_t unit = 0; unit < forms.size(); ++unit) {
      if (forms[unit] == Form::kRaw) continue;
      packed[timeline_.units[unit].id] = unit;
      if (forms[unit] == Form::kPackedOnCard) {
        choice.packed_on_card += candidates_[unit]->footprint;
      } else {
        choice.staging =
            std::max(choice.staging, StagingRoom(candidates_[unit]->largest, capacity_));
      }
    }
    const auto room = static_cast<std::int64_t>(capacity_ - choice.packed_on_card - choice.staging);
    if (packed.empty() || !Fits(gaps, room)) return;

    choice.absences = Schedule(timeline_, gaps, room);
    for (Plan::Absence& absence : choice.absences) {
      const auto it = packed.find(absence.unit);
      if (it == packed.end()) continue;
      absence.form = forms[it->second];
      absence.stored = candidates_[it->second]->stored;
    }
    choice.price = PacedPriceOf(timeline_, choice.absences, choice.staging, costs_, incumbents_);
    if (incumbents_.Total(choice.price) < incumbents_.Total(best_.price)) best_ = std::move(choice);
  }

  const Timeline& timeline_;
  const Bytes capacity_;
  const Costs& costs_;
  const Incumbents& incumbents_;
  const std::vector<const Packable*> candidates_;
  Bytes largest_ = 0;
  Bytes typical_ = 0;
  Choice best_;
};

}  // namespace

Bytes PossibleSaving(const Plan& plan, const Packables& packables) {
  Bytes bytes = 0;
  for (const Plan::Unit& unit : plan.units) {
    const auto it = packables.find(unit.id);
    if (it != packables.end() && it->second.Steady(plan.cycle.length))
      bytes += Minus(unit.size, it->second.stored);
  }
  return bytes;
}

void ConsiderPacking(Plan& plan, const Timeline& timeline, const Costs& costs,
                     const Packables& packables, const Incumbents& now) {
  if (costs.unpack_bytes_per_ns == 0) return;
  // A warm start's cycle has no times, so it is planned again once there is something to pack.
  plan.depends_on_packing = true;
  if (timeline.measured_ns == 0) return;
  Incumbents incumbents = now;
  incumbents.laps *= kLivesOfAForm;
  const Price raw = PacedPriceOf(timeline, plan.absences, 0, costs, incumbents);
  const double resident_ns = PacedPriceOf(timeline, {}, 0, costs, incumbents).lap;
  plan.depends_on_packing = raw.lap > (1 + kLeastDelay) * resident_ns;
  // What is packed already would have to be written back raw, which the raw price includes.
  if (!plan.depends_on_packing && incumbents.forms.empty()) return;

  Choice best = Search(timeline, plan.capacity, costs, packables, incumbents).Best();
  // Otherwise whatever it gains is not from packing, and the raw choices have weighed that.
  if (TrafficOf(best.absences) > (1 - kLeastGain) * TrafficOf(plan.absences)) return;
  const double least_gain = incumbents.forms.empty() ? kLeastGain : 0;
  if (incumbents.Total(best.price) < (1 - least_gain) * incumbents.Total(raw)) {
    plan.absences = std::move(best.absences);
    plan.slack = best.slack;
    plan.packed_on_card = best.packed_on_card;
    plan.staging = best.staging;
    plan.depends_on_packing = true;
    plan.laps_until_review.reset();
    if (raw.lap < (1 - kLeastGain) * best.price.lap)
      plan.laps_until_review = now.LapsUntilItPays(raw, best.price);
  } else if (best.price.lap < (1 - kLeastGain) * raw.lap) {
    plan.laps_until_review =
        std::min(plan.laps_until_review.value_or(kNever), now.LapsUntilItPays(best.price, raw));
  }
}

}  // namespace forefetch
