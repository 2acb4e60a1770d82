// Follows the live launches through a plan and says which moves are due.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "prefetch/policy/follower.h"
#include "prefetch/policy/moves.h"

namespace forefetch {

// Not thread-safe. Building one takes time in proportion to the cycle; each launch takes little.
class Replayer {
 public:
  explicit Replayer(Plan plan);

  // Notes a launch. Returns true if the position jumped, after which `Reconcile` is needed.
  bool Follow(std::span<const Use> uses);
  // Notes the launches in [from, to), whose uses are among the sorted `history`.
  void CatchUp(std::span<const Use> history, Tick from, Tick to);

  // Adds whatever puts every unit where the plan has it just before the launch last followed,
  // which is at `now` on the device's clock.
  void Reconcile(Moves& moves, Tick now);
  // Brings a unit that has just been allocated, if the plan has it on the card here.
  void Welcome(Moves& moves, Tick now, UnitId unit) const;
  // Adds what the plan has before that launch, and what it has right after it.
  void MoveBefore(Moves& moves, Tick now);
  void MoveAfter(Moves& moves, Tick now, std::span<const Use> uses);

  // The fewest launches, from the one last followed, until one that has moves after it.
  Tick UntilNextMove() const;
  // Launches from the one last followed until the unit's next use; kNever for a stranger.
  Tick UntilNextUse(UnitId unit) const;
  // The uses that only faults revealed, of the launch last followed. Once they are prefetched they
  // fault no more, so the caller must enter them in the history itself.
  std::span<const Use> UnnamedUses() const;

  // Whether the latest lap's worth of launches has used more that the plan lacks than it can spare.
  bool outflanked() const { return stranger_bytes_ > plan_.slack / 2 + plan_.capacity / 256; }

  const Plan& plan() const { return plan_; }
  const Follower& follower() const { return follower_; }
  std::int64_t laps() const { return follower_.position() / plan_.cycle.length; }

 private:
  struct Hint {
    Tick after;
    Move::Kind kind;
    Tick until_due;
    UnitId unit;

    auto operator<=>(const Hint&) const = default;
  };
  struct Unit {
    std::vector<Tick> ticks;
    std::vector<std::size_t> absences;  // In order of `evict_after`.
    Tick last_stray = -kNever;
  };

  void AddCopyHint(const Plan::Absence& absence);
  void MoveThrough(Moves& moves, Tick now, Tick position);
  // For how many launches after `position` the unit has been away, or -1 if it is not.
  Tick AwayFor(const Unit& unit, Tick position) const;
  Tick UntilUse(const Unit& unit, Tick position) const;

  Plan plan_;
  Follower follower_;
  std::vector<Hint> hints_;
  std::vector<Use> unnamed_;
  absl::flat_hash_map<UnitId, Unit> units_;
  Tick next_lap_ = 0;  // With `next_hint_`, the first hint not yet given.
  std::size_t next_hint_ = 0;

  Tick launches_ = 0;
  Tick stranger_at_ = 0;
  absl::flat_hash_set<UnitId> strangers_;
  Bytes stranger_bytes_ = 0;
};

}  // namespace forefetch
