// How the improviser follows the program, and the moves that it makes at each launch.
#include "prefetch/policy/improviser.h"

#include <algorithm>
#include <tuple>

namespace forefetch {
namespace {

constexpr Trail::Index kFewestVisitsAgo = 4;
// Among the surprises that show the forecast to be wrong.
constexpr Bytes kWeightOfAMiss = 4;
constexpr Trail::Index kVisitsAheadPerUnit = 16;
constexpr int kVisitsToTrust = 4;
// Live memory is provided for at its peak over this many cards' worth of visits, or up to twice it.
constexpr Bytes kCardsPerPeak = 2;
// Each choice looks at every unit, so with many of them surprises may not each cause one.
constexpr std::size_t kUnitsPerLaunch = 128;

}  // namespace

bool Improviser::LongAgo(Trail::Mark mark) const {
  const Trail::Mark now = trail_.now();
  return now.bytes - mark.bytes > capacity_ / 6 && now.index - mark.index >= kFewestVisitsAgo;
}

Trail::Index Improviser::Horizon() const {
  return std::min(trail_.now().index, trail_.next() + (kVisitsAheadPerUnit * std::ssize(units_)));
}

void Improviser::Hold(Unit& unit, Bytes bytes) {
  held_ += bytes - std::exchange(unit.standing.held, bytes);
  unit.standing.present = bytes > 0;
  if (bytes > 0 && (unit.placement != Placement::kResident || unit.standing.live == 0)) {
    leavers_.insert(&unit);
  } else {
    leavers_.erase(&unit);
  }
}

void Improviser::Dequeue(Unit& unit) {
  if (std::exchange(unit.queued, false)) queued_ -= unit.size;
}

void Improviser::OnAllocate(UnitId id, Bytes size, Tick now) {
  OnFree(id);
  Unit& unit = units_[id] = {.id = id, .size = size, .serial = serials_++};
  if (!watching_) return;
  trail_.Append(id, size, now, true);
  unit.stay = Stay(trail_.now(), now);
  unit.standing.live = size;
  Hold(unit, size);
  // Another model is being loaded.
  if (LongAgo(on_course_) && LongAgo(latest_death_)) {
    trail_.LoseAnchor();
    loading_ = true;
  }
}

void Improviser::OnFree(UnitId id) {
  const auto it = units_.find(id);
  if (it == units_.end()) return;
  for (Bytes& peak : peaks_) peak = Minus(peak, it->second.size);
  Hold(it->second, 0);
  Dequeue(it->second);
  trail_.Forget(id);
  units_.erase(it);
}

void Improviser::OnDeath(UnitId id) {
  const auto it = units_.find(id);
  if (it == units_.end()) return;
  it->second.standing.live = 0;
  it->second.visits_to_trust = kVisitsToTrust;
  latest_death_ = trail_.now();
  if (it->second.standing.held > 0) leavers_.insert(&it->second);
}

void Improviser::Seed(Tick now) {
  watching_ = true;
  std::vector<Unit*> units;
  for (auto& [id, unit] : units_) units.push_back(&unit);
  std::ranges::sort(units, {}, &Unit::serial);
  for (Unit* unit : units) {
    trail_.Append(unit->id, unit->size, now, true);
    unit->stay = Stay(trail_.now(), now - 1);
  }
}

void Improviser::Rest() {
  if (!std::exchange(watching_, false)) return;
  Yield(nullptr);
  trail_ = {};
  loading_ = just_loaded_ = true;
  on_course_ = jumped_at_ = chosen_at_ = latest_death_ = {};
  peaks_ = {};
  peak_since_ = 0;
}

void Improviser::Yield(const Plan* plan) {
  steering_ = false;
  for (auto& [id, unit] : units_) unit.placement = Placement::kResident;
  if (plan == nullptr) return;
  for (const Plan::Unit& planned : plan->units) {
    const auto it = units_.find(planned.id);
    if (it == units_.end()) continue;
    it->second.placement = planned.placement;
    if (planned.placement == Placement::kFar) it->second.reads.TakeAsSparse(far_times_);
  }
}

absl::flat_hash_set<UnitId> Improviser::Streamed() const {
  absl::flat_hash_set<UnitId> streamed;
  for (const auto& [id, unit] : units_) {
    if (unit.placement == Placement::kStreamed) streamed.insert(id);
  }
  return streamed;
}

void Improviser::BeginVisit(Unit& unit, const Use& use) {
  // Which block an allocator hands out next says little about where the program is.
  if (use.evidence == Evidence::kArgument && !use.blank()) {
    bool on_course = trail_.Advance(unit.id, Tolerance());
    if (!on_course) {
      surprising_ += unit.size * (unit.standing.present ? 1 : kWeightOfAMiss);
      const bool adrift = trail_.next() == trail_.now().index;
      const bool sure =
          surprising_ > Tolerance() / 2 && (++surprises_ > 1 || !unit.standing.present);
      on_course = (adrift || sure) && trail_.Jump(unit.id);
      if (on_course) {
        loading_ = false;
        jumped_at_ = trail_.now();
        cursor_ = 0;
        stale_ = true;
      }
    }
    if (on_course) {
      surprises_ = 0;
      surprising_ = 0;
      on_course_ = trail_.now();
    }
  }
  trail_.Append(unit.id, unit.size, use.tick, false);
  unit.stay.Begin(trail_.now(), use.tick);
  unit.reads.BeginVisit();
  unit.visits_to_trust -= unit.recycled() ? 1 : 0;
}

bool Improviser::MostlyFar(std::span<const Use> launch, Bytes extent) const {
  Bytes far = 0;
  for (const Use& use : launch) {
    const auto it = use.far_key().second == extent ? units_.find(use.unit) : units_.end();
    if (it != units_.end() && it->second.placement == Placement::kFar) far += use.size;
  }
  return 2 * far >= extent;
}

bool Improviser::ReadsDensely(Unit& unit, const Use& use, std::span<const Use> launch) {
  if (use.evidence != Evidence::kArgument || use.kernel == KernelKey::kTransfer) return false;
  // A small neighbour in the same unit counts as dense, since its reads are not timed.
  unit.extent = std::max(unit.recycled() ? 0 : unit.extent, use.far_key().second);
  if (unit.extent < kSmallestSparse) return false;
  unit.reads.Note(use);
  if (unit.placement != Placement::kFar || IsSparse(unit)) return false;
  // The same tensor of the other layers is about to be read in the same way. But a unit that is
  // far only for its neighbour's sake says nothing of them.
  const bool telling = use.far_key().second == unit.extent && MostlyFar(launch, unit.extent);
  for (auto& [id, other] : units_) {
    if (other.placement != Placement::kFar || other.extent != unit.extent) continue;
    if (!telling && &other != &unit) continue;
    other.reads.TakeAsDense();
    other.placement = Placement::kStreamed;
  }
  unit.reads.Note(use);
  return true;
}

bool Improviser::Observe(std::span<const Use> uses, double ns, Tick now, const Readings& readings) {
  capacity_ = readings.capacity;
  if (!watching_) Seed(now);
  if (trail_.now().bytes - peak_since_ > kCardsPerPeak * capacity_) {
    peaks_ = {0, peaks_[0]};
    peak_since_ = trail_.now().bytes;
  }
  peaks_[0] = std::max(peaks_[0], readings.live);

  bool misplaced = false;
  for (const Use& use : uses) {
    const auto it = use.touches_memory() ? units_.find(use.unit) : units_.end();
    if (it == units_.end()) continue;
    Unit& unit = it->second;
    used_at_ = now;
    if (LongAgo(unit.stay.latest())) {
      BeginVisit(unit, use);
      stuck_until_ = 0;
    } else {
      unit.stay.Continue(trail_.now(), now);
    }
    misplaced |= ReadsDensely(unit, use, uses);
    Dequeue(unit);
    if (unit.standing.stuck) continue;
    const bool revived = std::exchange(unit.standing.live, unit.size) == 0;
    // The engine fetches it, asked or not.
    if (unit.placement != Placement::kFar && (revived || !unit.standing.present)) {
      Hold(unit, unit.size);
      stuck_until_ = 0;
    }
  }
  trail_.Elapse(ns);
  if (misplaced) chosen_tick_ = -kNever;
  stale_ |= misplaced;
  return misplaced;
}

void Improviser::Steer(Moves& moves, Tick next, const Readings& readings, Bytes incoming) {
  capacity_ = readings.capacity;
  next_ = next;
  if (!watching_) Seed(next);
  peaks_[0] = std::max(peaks_[0], readings.live + incoming);
  stale_ |= readings.missed - missed_ > window_ / 2 ||
            trail_.now().bytes - chosen_at_.bytes > capacity_ / 4;
  stale_ |= readings.packing > packing_read_ + (window_ / 4) ||
            readings.packing + (window_ / 4) < packing_;
  const bool rested = next - chosen_tick_ > static_cast<Tick>(units_.size() / kUnitsPerLaunch);
  if (!steering_ || (stale_ && rested) ||
      Minus(peaks_[0], capacity_) > provided_for_ + (window_ / 4)) {
    missed_ = readings.missed;
    packing_read_ = readings.packing;
    Choose(moves, incoming);
  } else if (next >= stuck_until_ || incoming > 0) {
    FetchAhead(moves, incoming);
  }
}

Improviser::Rank Improviser::RankOf(const Unit& unit) const {
  if (unit.standing.held == 0 || unit.standing.stuck) return Rank::kNone;
  if (unit.standing.live == 0)
    return LongAgo(unit.stay.latest()) ? Rank::kColdDead : Rank::kWarmDead;
  if (unit.stay.Lasts(trail_.now(), next_)) return Rank::kNone;
  if (unit.placement != Placement::kResident) return Rank::kStreamed;
  return MayStream(unit) ? Rank::kResident : Rank::kNone;
}

bool Improviser::EvictOne(Moves& moves, Trail::Index after, Rank least) {
  Unit* victim = nullptr;
  std::tuple<Rank, Trail::Index, std::uint64_t> best;
  const auto consider = [&](Unit& unit) {
    const Rank rank = RankOf(unit);
    if (rank < least) return;
    const Trail::Index due = unit.placement == Placement::kFar
                                 ? kNever
                                 : trail_.Next(unit.id, Tolerance()).value_or(kNever);
    const std::tuple key(rank, due, unit.serial);
    if (due <= after || (victim != nullptr && key < best)) return;
    victim = &unit;
    best = key;
  };
  for (Unit* unit : leavers_) consider(*unit);
  if (victim == nullptr && least == Rank::kResident) {
    for (auto& [id, unit] : units_) consider(unit);
  }
  if (victim == nullptr) return false;

  const Trail::Index due = std::get<1>(best);
  moves.Evict(victim->id, due == kNever ? kNever : next_ + trail_.LaunchesUntil(due));
  Hold(*victim, 0);
  Dequeue(*victim);
  cursor_ = std::min(cursor_, due);
  return true;
}

Improviser::Unit* Improviser::NextAbsent() {
  for (cursor_ = std::max(cursor_, trail_.next()); cursor_ < Horizon(); ++cursor_) {
    const Trail::Visit& visit = trail_[cursor_];
    const auto it = units_.find(visit.unit);
    if (it == units_.end()) continue;
    Unit& unit = it->second;
    if (!unit.standing.present && !unit.standing.stuck && unit.placement != Placement::kFar &&
        (unit.standing.live > 0 || !visit.birth)) {
      return &unit;
    }
  }
  return nullptr;
}

void Improviser::FetchAhead(Moves& moves, Bytes incoming) {
  fetched_for_ = next_;
  // A visit that is over frees room, which is soon enough to look again.
  stuck_until_ = next_ + 1 + static_cast<Tick>(leavers_.size() / 32);
  const Bytes room = Minus(capacity_, packing_ + incoming);
  while (held_ > room && EvictOne(moves, trail_.next(), Rank::kResident)) {
  }
  while (Unit* unit = NextAbsent()) {
    // A resident unit makes way only for what would otherwise be late.
    const bool urgent = queued_ < window_ / 2 && trail_.BytesUntil(cursor_) < capacity_ / 8;
    // Fetching further ahead hides no more, and spare room is better spent on what would leave.
    const bool early = queued_ >= window_ && unit->placement == Placement::kStreamed && !unit->rare;
    while (held_ - unit->standing.held + unit->size > room) {
      if (early) return;
      if (!EvictOne(moves, cursor_, urgent ? Rank::kResident : Rank::kStreamed)) return;
    }
    last_due_ = std::max(last_due_ + 1, next_ + trail_.LaunchesUntil(cursor_));
    moves.Bring(unit->id, last_due_);
    Hold(*unit, unit->size);
    if (!std::exchange(unit->queued, true)) queued_ += unit->size;
  }
  // Whatever comes next will need room.
  while (held_ + window_ > room && EvictOne(moves, trail_.now().index, Rank::kStreamed)) {
  }
}

}  // namespace forefetch
