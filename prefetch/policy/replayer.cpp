#include "prefetch/policy/replayer.h"

#include <algorithm>

namespace forefetch {
namespace {

constexpr std::size_t kRareUses = 4;
// A wait of this share of the cycle separates two visits.
constexpr Tick kWaitsPerCycle = 32;

Tick Wrap(Tick position, Tick length) { return ((position % length) + length) % length; }

}  // namespace

Replayer::Replayer(Plan plan) : plan_(std::move(plan)), follower_(plan_.cycle) {
  const Tick length = plan_.cycle.length;
  for (const Use& use : plan_.cycle.uses) {
    if (use.touches_memory()) units_[use.unit].ticks.push_back(use.tick);
    if (use.evidence == Evidence::kFault) unnamed_.push_back(use);
  }
  for (std::size_t i = 0; i < plan_.absences.size(); ++i) {
    const Plan::Absence& absence = plan_.absences[i];
    hints_.push_back(
        {absence.evict_after, Move::Kind::kEvict, absence.due - absence.evict_after, absence.unit});
    hints_.push_back({absence.bring_after % length, Move::Kind::kBring,
                      absence.due - absence.bring_after, absence.unit});
    units_[absence.unit].absences.push_back(i);
  }
  for (auto& [id, unit] : units_) {
    std::ranges::sort(unit.absences, {},
                      [&](std::size_t i) { return plan_.absences[i].evict_after; });
  }
  for (const Plan::Absence& absence : plan_.absences) AddCopyHint(absence);
  std::ranges::sort(hints_);
}

// What an earlier visit wrote can be written back while the unit waits for its last one.
void Replayer::AddCopyHint(const Plan::Absence& absence) {
  if (absence.blank) return;
  const Tick length = plan_.cycle.length;
  const Unit& unit = units_.at(absence.unit);
  auto use = std::ranges::lower_bound(unit.ticks, absence.evict_after);
  Tick before = 0;
  for (std::size_t i = 1; i < unit.ticks.size(); ++i) {
    const Tick later = *use;
    use = std::prev(use == unit.ticks.begin() ? unit.ticks.end() : use);
    const Tick wait = Wrap(later - *use, length);
    before += wait;
    const auto ends_here = [&](std::size_t other) {
      return plan_.absences[other].due % length == later;
    };
    if (std::ranges::any_of(unit.absences, ends_here)) return;
    if (wait <= length / kWaitsPerCycle) continue;
    hints_.push_back({*use, Move::Kind::kCopy, before, absence.unit});
    return;
  }
}

bool Replayer::Follow(std::span<const Use> uses) {
  if (++launches_ - stranger_at_ > plan_.cycle.length && stranger_bytes_ > 0) {
    strangers_.clear();
    stranger_bytes_ = 0;
  }
  for (const Use& use : uses) {
    if (use.evidence != Evidence::kArgument || units_.contains(use.unit)) continue;
    stranger_at_ = launches_;
    if (!outflanked() && strangers_.insert(use.unit).second) stranger_bytes_ += use.size;
  }
  return follower_.Step(uses);
}

void Replayer::CatchUp(std::span<const Use> history, Tick from, Tick to) {
  for (Tick tick = from; tick < to; ++tick) {
    const auto uses = std::ranges::equal_range(history, tick, {}, &Use::tick);
    Follow({uses.begin(), uses.end()});
  }
}

Tick Replayer::UntilUse(const Unit& unit, Tick position) const {
  const Tick tick = Wrap(position, plan_.cycle.length);
  const auto it = std::ranges::upper_bound(unit.ticks, tick);
  return (it != unit.ticks.end() ? *it : unit.ticks.front() + plan_.cycle.length) - tick;
}

Tick Replayer::UntilNextMove() const {
  // MoveThrough leaves off at a hint, never past the last.
  return hints_.empty() ? kNever : next_lap_ + hints_[next_hint_].after - follower_.position();
}

Tick Replayer::UntilNextUse(UnitId unit) const {
  const auto it = units_.find(unit);
  return it == units_.end() ? kNever : UntilUse(it->second, follower_.position());
}

Tick Replayer::AwayFor(const Unit& unit, Tick position) const {
  if (unit.absences.empty()) return -1;
  const Tick tick = Wrap(position, plan_.cycle.length);
  const auto later = std::ranges::upper_bound(
      unit.absences, tick, {}, [&](std::size_t i) { return plan_.absences[i].evict_after; });
  const Plan::Absence& latest =
      plan_.absences[later == unit.absences.begin() ? unit.absences.back() : *(later - 1)];
  const Tick away = Wrap(tick - latest.evict_after, plan_.cycle.length);
  return away < latest.bring_after - latest.evict_after ? away : -1;
}

std::span<const Use> Replayer::UnnamedUses() const {
  const auto range = std::ranges::equal_range(
      unnamed_, Wrap(follower_.position(), plan_.cycle.length), {}, &Use::tick);
  return {range.begin(), range.end()};
}

void Replayer::Reconcile(Moves& moves, Tick now) {
  moves.plan = &plan_;
  const Tick done = follower_.position() - 1;
  std::vector<std::pair<Tick, UnitId>> wanted;
  for (const Plan::Unit& planned : plan_.units) {
    if (planned.placement == Placement::kFar) continue;
    const Unit& unit = units_.at(planned.id);
    const Tick due = now - 1 + UntilUse(unit, done);
    if (AwayFor(unit, done) >= 0) {
      moves.Evict(planned.id, due);
    } else {
      wanted.emplace_back(due, planned.id);
    }
  }
  std::ranges::sort(wanted);
  for (const auto& [due, unit] : wanted) moves.Bring(unit, due);

  const Tick tick = Wrap(done + 1, plan_.cycle.length);
  next_lap_ = done + 1 - tick;
  next_hint_ = std::ranges::lower_bound(hints_, tick, {}, &Hint::after) - hints_.begin();
}

void Replayer::Welcome(Moves& moves, Tick now, UnitId unit) const {
  const auto it = units_.find(unit);
  const Tick done = follower_.position() - 1;
  if (it != units_.end() && AwayFor(it->second, done) < 0)
    moves.Bring(unit, now - 1 + UntilUse(it->second, done));
}

void Replayer::MoveThrough(Moves& moves, Tick now, Tick position) {
  while (!hints_.empty()) {
    if (next_hint_ == hints_.size()) {
      next_hint_ = 0;
      next_lap_ += plan_.cycle.length;
    }
    const Hint& hint = hints_[next_hint_];
    if (next_lap_ + hint.after > position) return;
    const Tick due = now + next_lap_ + hint.after + hint.until_due - follower_.position();
    moves.list.push_back({hint.kind, hint.unit, due});
    ++next_hint_;
  }
}

void Replayer::MoveBefore(Moves& moves, Tick now) {
  MoveThrough(moves, now, follower_.position() - 1);
}

void Replayer::MoveAfter(Moves& moves, Tick now, std::span<const Use> uses) {
  // A last use that comes a little late has undone its eviction, and a stray mention of a rarely
  // used unit has fetched it. Scratch memory that is out of step would only be fetched again.
  const Tick late = 8 + (plan_.cycle.length / 64);
  for (const Use& use : uses) {
    const auto it = use.touches_memory() ? units_.find(use.unit) : units_.end();
    if (it == units_.end()) continue;
    const Tick away = AwayFor(it->second, follower_.position());
    if (away < 0) continue;
    // A stale pointer that turns up twice is likely to turn up in every layer.
    const bool repeated =
        away > late && now - std::exchange(it->second.last_stray, now) < plan_.cycle.length;
    if (away <= late || (it->second.ticks.size() <= kRareUses && !repeated)) {
      moves.Evict(use.unit, now + UntilUse(it->second, follower_.position()));
    }
  }
  MoveThrough(moves, now, follower_.position());
}

}  // namespace forefetch
