// Decides, launch by launch, whether to improvise, learn, replay or resynchronise.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "prefetch/policy/improviser.h"
#include "prefetch/policy/learner.h"

namespace forefetch {

// One for each device. Not thread-safe.
class Pilot {
 public:
  struct Setup {
    bool sees_faults = false;
    // False for the baseline that only replays the order of uses, and leaves eviction to the
    // driver.
    bool keeps_resident_set = true;
    std::function<void()> on_lap = [] {};  // Called each time a replayed cycle is completed.
    TakeCensus take_census{};              // Without one, nothing is improvised.
  };

  explicit Pilot(Setup setup);

  // Replays a cycle from an earlier run without waiting to see it. False if it needs no plan.
  bool WarmStart(Cycle cycle, const Survey& survey);
  // Gives up the warm start's plan, unless the program has since been seen to follow it.
  Moves ForgetWarmStart();

  // Bracket each launch, whose tick is `now()` before the first. `ns` is its expected time.
  Moves BeforeLaunch(KernelKey kernel, double ns, std::span<Need> needs, const Readings& readings);
  Moves AfterLaunch(Tick tick, const Readings& readings);
  // Instead of both, for a launch that uses no unit. False, with nothing done, if a move may be
  // due.
  bool LetBy(double ns);
  Tick now() const { return now_; }
  // For readings that come between launches.
  Moves Notice(const Readings& readings);
  // Before a region of that size is allocated.
  Moves MakeWay(Bytes size, const Readings& readings);

  // After a launch: whether it is time to look for a plan, for which `Study` should follow.
  bool wants_survey() const { return wants_survey_; }
  void Study(Survey survey);

  // Ends the learner's thread. No new plan is made afterwards.
  void Stop();

  void OnAllocate(UnitId unit, Bytes size);
  void OnFree(UnitId unit);
  // The allocator has taken back all of it.
  void OnDeath(UnitId unit);

 private:
  void TakeOutcome();
  void Adopt(Learner::Outcome outcome);
  void Activate(std::unique_ptr<Replayer> replayer);
  void StandDown(Moves& moves);
  std::span<const Use> Note(KernelKey kernel, double ns, std::span<const Need> needs);
  void Follow(std::span<const Use> uses, Moves& moves);
  void Improvise(Moves& moves, Tick next, Bytes incoming = 0);
  bool MayImprovise() const;
  // A plan made from such launches would be for the loading, and would displace the profile's.
  bool MayBeLoading(Tick tick) const;
  void FinishLap(Moves& moves);
  void StartLap();
  bool Searching() const;
  Tick SearchInterval() const;
  void ScheduleLesson();
  Tick Leeway() const;

  const Setup setup_;
  Learner learner_;
  Improviser improviser_;
  // Set when the next launch should wait for the learner. Where nothing streams the GPU is far
  // behind anyway, and a program that never synchronises would issue all its work unplanned.
  bool await_learner_ = false;
  bool wants_survey_ = false;

  Tick now_ = 0;     // The next launch's tick.
  Tick leeway_ = 0;  // Launches that may yet be let by.
  Readings readings_;
  std::vector<Use> recent_;  // Not yet given to the learner.
  absl::flat_hash_map<UnitId, Tick> died_at_;
  double unassigned_ns_ = 0;  // Of the launches since the last that had a use.

  std::unique_ptr<Replayer> active_;
  // Plans of phases that the program has left. They keep following, in case it returns.
  std::vector<std::unique_ptr<Replayer>> dormant_;
  Tick launches_astray_ = 0;
  bool needs_reconcile_ = false;
  bool outgrown_ = false;  // The active plan serves for want of a better.
  bool spoiled_ = false;   // It counts on packing what no longer packs.
  bool stopped_ = false;
  bool unproven_warm_start_ = false;
  Tick loaded_by_ = 0;
  // A warm start's first moves come before the units exist. These have yet to get theirs.
  std::vector<UnitId> newcomers_;

  struct Lap {
    std::int64_t number = 0;
    Tick began = 0;
    Bytes missed_before = 0;
    Tick drift_before = 0;  // Launches less position.
    int jumps = 0;
  };
  Lap lap_;
  Bytes missed_last_lap_ = 0;
  std::int64_t first_lap_ = 0;
  std::int64_t laps_since_plan_ = 0;
  std::int64_t patience_ = 1;  // Laps that a plan gets before its review.

  Learner::Goal goal_ = Learner::Goal::kRemember;
  Tick lesson_at_ = -1;  // When the lesson in progress was submitted.
  Tick await_at_ = 0;
  Tick changed_at_ = 0;  // When the program last did something new.
  Tick searched_at_ = 0;
  // Plans that do not last are not worth the moves of taking them up.
  Tick no_plan_before_ = 0;
  std::int64_t laps_to_wait_ = 1;
  std::int64_t laps_in_plans_ = 0;  // Since the improviser last steered.
};

}  // namespace forefetch
