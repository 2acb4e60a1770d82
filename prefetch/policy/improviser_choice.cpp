// Which units the improviser keeps on the card, which it streams, and which it leaves far.
#include <algorithm>
#include <functional>
#include <limits>
#include <tuple>

#include "prefetch/policy/improviser.h"

namespace forefetch {
namespace {

constexpr Bytes kUnitsInWindow = 3;
// What the link carries while a segment is unmapped, checked and replaced.
constexpr Bytes kSmallestWindow = MiB(192);
// Of the time that kernels take, the share in which transfers are expected to hide. Samples of
// short kernels overstate it, and no spread is even.
constexpr double kHiddenShare = 0.75;
// A unit is rare if it waits this many times as long as the bulk of the visits do.
constexpr double kRareInterval = 2.2;

Bytes BytesOf(std::span<const Candidate> candidates, auto counts) {
  Bytes bytes = 0;
  for (const Candidate& candidate : candidates)
    bytes += std::invoke(counts, candidate) ? candidate.size : 0;
  return bytes;
}

}  // namespace

std::vector<Improviser::Unit*> Improviser::Recount() {
  std::vector<Unit*> units;
  for (auto& [id, unit] : units_) units.push_back(&unit);
  std::ranges::sort(units, {}, &Unit::serial);
  std::vector<UnitId> ids(units.size());
  std::ranges::transform(units, ids.begin(), &Unit::id);
  Census census = take_census_(ids);
  far_times_ = std::move(census.far_times);
  link_bytes_per_ns_ = census.link_bytes_per_ns;
  held_ = 0;
  for (std::size_t i = 0; i < units.size(); ++i) {
    Unit& unit = *units[i];
    unit.standing = census.standings[i];
    // The launch that is on its way takes its units' room whatever the census says.
    if (unit.stay.used_at() >= next_ && !unit.standing.stuck && unit.placement != Placement::kFar) {
      unit.standing.held = unit.standing.live = unit.size;
      unit.standing.present = true;
    }
    held_ += unit.standing.held;
  }
  return units;
}

void Improviser::SizeWindow(std::span<Unit* const> units) {
  std::vector<Bytes> sizes;
  for (const Unit* unit : units) {
    if (unit->standing.live > 0 && !unit->standing.stuck) sizes.push_back(unit->size);
  }
  typical_ = TypicalSize(std::move(sizes));
  // Very large units take long enough to read that one less will do.
  const Bytes units_room =
      std::clamp(capacity_ / 12, (kUnitsInWindow - 1) * typical_, kUnitsInWindow * typical_);
  window_ = std::clamp(units_room, std::min(kSmallestWindow, capacity_ / 16), capacity_ / 3);
}

bool Improviser::MayStream(const Unit& unit) const {
  if (unit.standing.stuck || unit.standing.live == 0) return false;
  const Stay& stay = unit.stay;
  if (LongAgo(stay.latest())) return true;
  // What is new may be scratch memory, and what is still in use long after its visit began is.
  if (stay.newborn()) return trail_.now().bytes - stay.latest().bytes > Tolerance();
  return stay.latest().bytes - stay.began().bytes <= capacity_ / 6;
}

// A change in how one layer's tensor is read is about to come to the other layers' too.
void Improviser::ShareReads(std::span<Unit* const> units) {
  absl::flat_hash_map<FarTimes::key_type, const Unit*> changed;
  for (const Unit* unit : units) {
    const std::optional<FarTimes::key_type> former = unit->reads.FormerReader();
    if (former && MayStream(*unit) && IsSparse(*unit)) changed[*former] = unit;
  }
  if (changed.empty()) return;
  for (Unit* unit : units) {
    const std::optional<FarTimes::key_type> reader = unit->reads.Reader();
    const auto it = reader ? changed.find(*reader) : changed.end();
    if (it != changed.end() && unit->stay.began().index < it->second->stay.began().index)
      unit->reads = it->second->reads;
  }
}

bool Improviser::IsSparse(const Unit& unit) const {
  if (unit.extent < kSmallestSparse) return false;
  const double share = unit.placement == Placement::kFar ? kDenseShare : kSparseShare;
  const std::optional<double> ns = unit.reads.FarNs(far_times_);
  return ns && *ns * link_bytes_per_ns_ < share * static_cast<double>(unit.size);
}

Bytes Improviser::ChooseFar(std::span<Unit* const> units, Bytes wanted, Placements& chosen) const {
  std::vector<std::tuple<bool, bool, std::uint64_t, Unit*>> sparse;
  for (Unit* unit : units) {
    if (MayStream(*unit) && IsSparse(*unit))
      sparse.emplace_back(unit->placement != Placement::kFar, unit->standing.held > 0, unit->serial,
                          unit);
  }
  std::ranges::sort(sparse);
  Bytes found = 0;
  for (const auto& [must_move, on_card, serial, unit] : sparse) {
    if (found >= wanted) break;
    unit->reads.TakeAsSparse(far_times_);
    chosen[unit->id] = Placement::kFar;
    found += unit->size;
  }
  return found;
}

Candidate Improviser::CandidateFor(const Unit& unit) const {
  // Units of one size take over each other's memory as it is. A large one would fill the window.
  const bool awkward = unit.size > std::max(window_ / 2, typical_);
  const int reluctance = unit.size == typical_ ? 0 : 1;
  return {
      .unit = unit.id,
      .size = unit.size,
      .weight = std::min(unit.size, typical_),
      .reluctance = awkward ? Candidate::kMostReluctance : reluctance,
      .chosen = unit.placement != Placement::kResident || (!steering_ && unit.standing.held == 0)};
}

// An allocator's blocks come and go, so one leaves only when its room is needed.
bool Improviser::IsOpen(const Unit& unit, const Placements& chosen) const {
  return MayStream(unit) && !chosen.contains(unit.id) &&
         (!unit.recycled() || trail_.now().bytes - unit.stay.latest().bytes > 2 * capacity_);
}

void Improviser::MarkRare(std::span<Unit* const> units, const Placements& chosen) const {
  // A unit in its first pass has no interval yet, and a loop that short would not need streaming.
  const auto interval = [&](UnitId id) {
    return static_cast<double>(std::max(trail_.Interval(id), capacity_ / 2));
  };
  double bytes = 0;
  double rate = 0;
  for (const Unit* unit : units) {
    if (!IsOpen(*unit, chosen)) continue;
    bytes += static_cast<double>(unit->size);
    rate += static_cast<double>(unit->size) / interval(unit->id);
  }
  for (Unit* unit : units) unit->rare = interval(unit->id) * rate > kRareInterval * bytes;
}

Improviser::Prospects Improviser::Sort(std::span<Unit* const> units,
                                       const Placements& chosen) const {
  Prospects prospects;
  std::vector<Candidate>& ahead = prospects.frequent;
  absl::flat_hash_map<UnitId, bool> seen;  // Whether it is frequent.
  bool counted = false;                    // Scratch memory's visits go with the one before them.
  for (Trail::Index index = trail_.next(); index < Horizon(); ++index) {
    const Trail::Visit& visit = trail_[index];
    const auto it = units_.find(visit.unit);
    if (it != units_.end() && IsOpen(it->second, chosen)) {
      const auto [known, first] = seen.try_emplace(visit.unit, false);
      counted = first && !it->second.rare;
      if (!counted) continue;
      known->second = true;
      ahead.push_back(CandidateFor(it->second));
    }
    prospects.ns += counted ? visit.ns : 0;
  }
  // From the same start each time, the same choice follows.
  std::ranges::rotate(ahead, std::ranges::min_element(ahead, {}, [&](const Candidate& candidate) {
                        return units_.at(candidate.unit).serial;
                      }));

  for (const Unit* unit : units) {
    const auto it = seen.find(unit->id);
    if (!IsOpen(*unit, chosen) || (it != seen.end() && it->second)) continue;
    Candidate& candidate = prospects.others.emplace_back(CandidateFor(*unit));
    // Nothing is going to fetch it.
    candidate.fixed = it == seen.end() && unit->standing.held == 0;
    candidate.chosen |= candidate.fixed;
  }
  return prospects;
}

void Improviser::ChooseStreamed(std::span<Unit* const> units, Bytes wanted,
                                Placements& chosen) const {
  MarkRare(units, chosen);
  auto [frequent, others, ns] = Sort(units, chosen);
  const auto any = [](const Candidate& /*candidate*/) { return true; };
  const Bytes chosen_frequent = BytesOf(frequent, &Candidate::chosen);
  const Bytes all_frequent = BytesOf(frequent, any);
  const Bytes all_others = BytesOf(others, any);

  Bytes from_frequent = 0;
  Bytes tolerance = std::numeric_limits<Bytes>::max();
  if (Settled()) {
    // Bytes on an idle link are free, and what is not expected soon may yet come.
    const auto hidden = static_cast<Bytes>(ns * link_bytes_per_ns_ * kHiddenShare);
    const bool first_pass = trail_[trail_.next()].birth;
    const Bytes least = Minus(wanted, all_others);
    from_frequent = std::clamp(first_pass ? wanted : hidden, least,
                               Minus(wanted, BytesOf(others, &Candidate::fixed)));
    // An estimate that wavers is no reason to move anything.
    if (chosen_frequent >= least && chosen_frequent <= wanted &&
        std::max(from_frequent, chosen_frequent) - std::min(from_frequent, chosen_frequent) <
            window_) {
      from_frequent = chosen_frequent;
    }
    tolerance = window_ + (window_ / 4);
  } else {
    const Bytes lacking = Minus(wanted, chosen_frequent + BytesOf(others, &Candidate::chosen));
    from_frequent = chosen_frequent + (all_frequent >= all_others / 2 ? lacking : 0);
    for (Candidate& candidate : others) candidate.fixed |= candidate.chosen;
  }
  Spread(frequent, from_frequent, tolerance);
  Spread(others, Minus(wanted, BytesOf(frequent, &Candidate::chosen)),
         std::numeric_limits<Bytes>::max());
  for (const auto* candidates : {&frequent, &others}) {
    for (const Candidate& candidate : *candidates) {
      if (candidate.chosen) chosen[candidate.unit] = Placement::kStreamed;
    }
  }
}

bool Improviser::Settled() const {
  if (trail_.next() == trail_.now().index) return false;
  const Bytes period = trail_.now().bytes - trail_[trail_.next()].bytes_before;
  const Bytes borne_out = on_course_.bytes - jumped_at_.bytes;
  // Loading leaves the overflow wherever it fell, so a first pass has nothing to lose.
  return trail_[trail_.next()].birth ? just_loaded_ && period > capacity_
                                     : borne_out >= std::min(period, capacity_);
}

Bytes Improviser::KeepPacked(Moves& moves, std::span<Unit* const> units, Bytes in_use,
                             Placements& chosen) {
  Bytes packed = 0;
  Bytes staying = in_use;  // However much streams.
  for (const Unit* unit : units) {
    packed += unit->standing.packed_on_card;
    if (unit->standing.packed_on_card > 0 || chosen.contains(unit->id) || IsOpen(*unit, chosen))
      staying = Minus(staying, unit->size);
  }
  packing_ = Minus(packing_read_, packed);
  const Bytes room = Minus(capacity_, packing_ + window_ + staying);
  const double share = packed > room ? static_cast<double>(room) / static_cast<double>(packed) : 1;

  Bytes seen = 0;
  Bytes kept = 0;
  Bytes raw = 0;
  for (const Unit* unit : units) {
    const Bytes footprint = unit->standing.packed_on_card;
    if (footprint == 0) continue;
    seen += footprint;
    if (chosen.contains(unit->id) || unit->standing.live == 0 ||
        static_cast<double>(kept + footprint) > share * static_cast<double>(seen)) {
      moves.Spill(unit->id);
      continue;
    }
    chosen[unit->id] = Placement::kStreamed;
    kept += footprint;
    raw += unit->size;
  }
  packing_ += kept;
  return raw;
}

Placements Improviser::Place(Moves& moves, std::span<Unit* const> units, Bytes incoming) {
  SizeWindow(units);
  Bytes in_use = incoming;
  Bytes warm = 0;  // Dead, but likely to be handed out again.
  for (const Unit* unit : units) {
    in_use += unit->standing.live;
    warm += LongAgo(unit->stay.latest()) ? 0 : Minus(unit->standing.held, unit->standing.live);
  }
  in_use += warm;
  const Bytes overflow = Minus(in_use, capacity_);
  in_use = std::max({in_use, peaks_[0], peaks_[1]});
  provided_for_ = Minus(in_use, capacity_);

  Placements chosen;
  ShareReads(units);
  const Bytes far = ChooseFar(units, overflow, chosen);
  const Bytes packed = KeepPacked(moves, units, in_use, chosen);
  // If far units can take all of the overflow, nothing streams, and no window is needed.
  if (far < overflow || overflow == 0)
    ChooseStreamed(units, Minus(in_use + window_ + packing_, capacity_ + far + packed), chosen);
  return chosen;
}

void Improviser::Choose(Moves& moves, Bytes incoming) {
  const std::vector<Unit*> units = Recount();
  const Placements chosen = Place(moves, units, incoming);
  moves.improvised = true;
  moves.loading = loading_;
  just_loaded_ = loading_ || (just_loaded_ && !Settled());
  leavers_.clear();
  std::vector<Unit*> queued;
  for (Unit* unit : units) {
    const auto it = chosen.find(unit->id);
    unit->placement = it != chosen.end() ? it->second : Placement::kResident;
    if (unit->placement != unit->standing.placement)
      moves.placed.emplace_back(unit->id, unit->placement);
    if (unit->standing.held > 0 && (it != chosen.end() || unit->standing.live == 0))
      leavers_.insert(unit);
    if (!unit->standing.present && (unit->queued || !steering_)) queued.push_back(unit);
    if (!unit->standing.present) Dequeue(*unit);
  }
  steering_ = true;
  stale_ = false;
  chosen_at_ = trail_.now();
  chosen_tick_ = next_;
  cursor_ = last_due_ = 0;
  // What came for an earlier forecast, and is not next, must not count as being fetched ahead.
  NextAbsent();
  for (Unit* unit : units) {
    if (unit->queued && trail_.Next(unit->id, Tolerance()).value_or(kNever) > cursor_)
      Dequeue(*unit);
  }

  FetchAhead(moves, incoming);
  // Fetches that have not begun, and are no longer wanted.
  for (const Unit* unit : queued) {
    if (unit->standing.held == 0) moves.Evict(unit->id, kNever);
  }
  for (const Unit* unit : units) {
    if (unit->placement == Placement::kResident || unit->standing.copied ||
        unit->standing.held == 0)
      continue;
    if (const std::optional<Trail::Index> due = trail_.Next(unit->id, Tolerance()))
      moves.Copy(unit->id, next_ + trail_.LaunchesUntil(*due));
  }
}

}  // namespace forefetch
