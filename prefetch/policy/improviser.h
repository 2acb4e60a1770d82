// Streams with no cycle: keeps a resident set, and fetches the rest along the trail's forecast.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"
#include "prefetch/learn/habits.h"
#include "prefetch/plan/spread.h"
#include "prefetch/policy/moves.h"

namespace forefetch {

// It watches every launch under pressure, so that it can take over from a plan at any of them.
// Between censuses it assumes that its moves are made. Not thread-safe.
class Improviser {
 public:
  explicit Improviser(TakeCensus take_census) : take_census_(std::move(take_census)) {}

  // Watching: improviser.cpp.

  void OnAllocate(UnitId id, Bytes size, Tick now);
  void OnFree(UnitId id);
  void OnDeath(UnitId id);
  // Takes one launch. Returns whether it reads densely something that is placed far.
  bool Observe(std::span<const Use> uses, double ns, Tick now, const Readings& readings);
  // Takes one that uses no unit.
  void Elapse(double ns) { trail_.Elapse(ns); }
  void Learn(const FarTimes& far_times) { far_times_ = far_times; }

  // Steering: improviser.cpp. `next` is the first launch that has not been issued, and `incoming`
  // the size of a region that is about to be allocated.

  void Steer(Moves& moves, Tick next, const Readings& readings, Bytes incoming = 0);
  // Leaves off, for a plan or for nothing.
  void Yield(const Plan* plan);
  // The pressure has ended, so launches will go unseen.
  void Rest();
  bool steering() const { return steering_; }
  // Whether it has made its moves for the uses so far.
  bool idle() const { return !steering_ || (!stale_ && fetched_for_ > used_at_); }
  absl::flat_hash_set<UnitId> Streamed() const;

 private:
  struct Unit {
    UnitId id{};
    Bytes size = 0;
    std::uint64_t serial = 0;  // In order of allocation.
    Standing standing{};
    Placement placement = Placement::kResident;
    Bytes extent = 0;         // Of the latest kernel to read it.
    bool queued = false;      // Asked for, and not yet used.
    bool rare = false;        // It is no part of the main loop.
    int visits_to_trust = 0;  // Before it counts as long-lived again, having died.
    Stay stay{};
    Reads reads{};

    bool recycled() const { return visits_to_trust > 0; }
  };
  // The units that may stream: those of the forecast's main loop in its order, and the rest.
  struct Prospects {
    std::vector<Candidate> frequent;
    std::vector<Candidate> others;
    double ns = 0;  // Of one pass over the frequent ones.
  };
  // What may leave, in the order in which it does.
  enum class Rank : std::uint8_t { kNone, kResident, kWarmDead, kStreamed, kColdDead };

  void Seed(Tick now);
  void BeginVisit(Unit& unit, const Use& use);
  // Of what the launch reads in extents of that size.
  bool MostlyFar(std::span<const Use> launch, Bytes extent) const;
  bool ReadsDensely(Unit& unit, const Use& use, std::span<const Use> launch);
  void Hold(Unit& unit, Bytes bytes);
  void Dequeue(Unit& unit);
  void FetchAhead(Moves& moves, Bytes incoming);
  Unit* NextAbsent();
  // Evicts a unit that is not expected before `after`. False if there is none of that rank or more.
  bool EvictOne(Moves& moves, Trail::Index after, Rank least);
  Rank RankOf(const Unit& unit) const;

  // Choosing the streamed and the far units: improviser_choice.cpp.

  void Choose(Moves& moves, Bytes incoming);
  // Returns the units in order of allocation.
  std::vector<Unit*> Recount();
  // Those that are not to be resident.
  Placements Place(Moves& moves, std::span<Unit* const> units, Bytes incoming);
  // What a plan has packed on the card stays so, as far as there is room. Returns its raw size.
  Bytes KeepPacked(Moves& moves, std::span<Unit* const> units, Bytes in_use, Placements& chosen);
  void SizeWindow(std::span<Unit* const> units);
  void ShareReads(std::span<Unit* const> units);
  bool IsSparse(const Unit& unit) const;
  // Returns the bytes that it has found.
  Bytes ChooseFar(std::span<Unit* const> units, Bytes wanted, Placements& chosen) const;
  bool IsOpen(const Unit& unit, const Placements& chosen) const;
  void MarkRare(std::span<Unit* const> units, const Placements& chosen) const;
  Prospects Sort(std::span<Unit* const> units, const Placements& chosen) const;
  // Whether the forecast is sure enough to move data for.
  bool Settled() const;
  void ChooseStreamed(std::span<Unit* const> units, Bytes wanted, Placements& chosen) const;
  Candidate CandidateFor(const Unit& unit) const;
  bool MayStream(const Unit& unit) const;

  // Whether a sixth of the card's worth of visits has gone by since.
  bool LongAgo(Trail::Mark mark) const;
  // The end of the forecast, or of as much of it as is worth looking through.
  Trail::Index Horizon() const;
  Bytes Tolerance() const { return capacity_ / 16; }

  const TakeCensus take_census_;
  absl::node_hash_map<UnitId, Unit> units_;
  std::uint64_t serials_ = 0;

  bool watching_ = false;
  Trail trail_;
  int surprises_ = 0;     // In a row.
  Bytes surprising_ = 0;  // Their weight.
  Trail::Mark jumped_at_;
  Trail::Mark latest_death_;
  bool loading_ = true;           // There is no forecast, and what is allocated stays.
  Trail::Mark on_course_;         // When the forecast was last borne out.
  std::array<Bytes, 2> peaks_{};  // Of live memory, in the latest two stretches of the trail.
  Bytes peak_since_ = 0;
  FarTimes far_times_;
  double link_bytes_per_ns_ = Costs().link_bytes_per_ns;

  bool steering_ = false;
  bool just_loaded_ = true;  // The streamed units have not been spread over a pass since.
  bool stale_ = false;       // The choice must be made again.
  Tick next_ = 0;
  Bytes capacity_ = 0;
  Bytes packing_ = 0;       // Of that, what packed copies and their staging are to take.
  Bytes packing_read_ = 0;  // What they took at the latest choice.
  Bytes typical_ = 0;       // The size of the unit that holds the median byte.
  Bytes window_ = 0;        // Room for streamed units to arrive, be read and leave in.
  Bytes provided_for_ = 0;
  Bytes missed_ = 0;
  Trail::Mark chosen_at_;
  Tick chosen_tick_ = 0;

  Bytes held_ = 0;
  Bytes queued_ = 0;
  absl::flat_hash_set<Unit*> leavers_;  // On the card, and streamed, far or dead.
  Trail::Index cursor_ = 0;             // The forecast before it has been fetched.
  Tick last_due_ = 0;
  Tick stuck_until_ = 0;
  Tick used_at_ = 0;      // The latest launch to use a unit.
  Tick fetched_for_ = 0;  // The next launch, when it last fetched ahead.
};

}  // namespace forefetch
