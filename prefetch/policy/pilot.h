// Decides, launch by launch, whether to learn, replay, resynchronise or stand down.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "prefetch/policy/learner.h"

namespace forefetch {

// A unit that a launch names.
struct Need {
  UnitId unit{};
  Bytes size = 0;
  bool doubtful = false;
  Tick next_use = kNever;  // The plan's prediction, which the pilot fills in.
  bool held = false;       // For the engine: the unit existed when the launch acquired it.
};

// One for each device. Thread-safe.
class Pilot {
 public:
  // `on_lap` is called, under the pilot's lock, each time a replayed cycle is completed.
  Pilot(Engine& engine, std::function<void()> on_lap);

  // Replays a cycle from an earlier run without waiting to see it. False if it needs no plan.
  // `set_aside` is the room that small allocations will come to take.
  bool WarmStart(Cycle cycle, const FarTimes& far_times = {}, Bytes set_aside = 0)
      ABSL_LOCKS_EXCLUDED(mutex_);
  // Gives up the warm start's plan, unless the program has since been seen to follow it.
  bool ForgetWarmStart() ABSL_LOCKS_EXCLUDED(mutex_);

  // Bracket each launch. The first returns the launch's tick.
  Tick BeforeLaunch(KernelKey kernel, std::span<Need> needs) ABSL_LOCKS_EXCLUDED(mutex_);
  void AfterLaunch(Tick tick) ABSL_LOCKS_EXCLUDED(mutex_);

  // Ends the learner's thread. No new plan is made afterwards.
  void Stop() ABSL_LOCKS_EXCLUDED(mutex_);

  void OnAllocate(UnitId unit) ABSL_LOCKS_EXCLUDED(mutex_);
  void OnFree(UnitId unit) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void TakeOutcome() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Adopt(Learner::Outcome outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Activate(std::unique_ptr<Replayer> replayer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StandDown() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Follow(std::span<const Use> uses) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // A plan made from such launches would be for the loading, and would displace the profile's.
  bool MayBeLoading(Tick tick) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FinishLap() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StartLap() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Teach() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Engine& engine_;
  const std::function<void()> on_lap_;
  const bool sees_faults_;
  Learner learner_;
  // Set when the next launch should wait for the learner. Without a plan the GPU is far behind
  // anyway, and a program that never synchronises would otherwise issue all its work unplanned.
  std::atomic<bool> await_learner_ = false;

  absl::Mutex mutex_;
  Tick now_ ABSL_GUARDED_BY(mutex_) = 0;             // The next launch's tick.
  std::vector<Use> recent_ ABSL_GUARDED_BY(mutex_);  // Not yet given to the learner.

  std::unique_ptr<Replayer> active_ ABSL_GUARDED_BY(mutex_);
  // Plans of phases that the program has left. They keep following, in case it returns.
  std::vector<std::unique_ptr<Replayer>> dormant_ ABSL_GUARDED_BY(mutex_);
  Tick launches_astray_ ABSL_GUARDED_BY(mutex_) = 0;
  bool needs_reconcile_ ABSL_GUARDED_BY(mutex_) = false;
  bool outgrown_ ABSL_GUARDED_BY(mutex_) = false;  // The active plan serves for want of a better.
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  bool unproven_warm_start_ ABSL_GUARDED_BY(mutex_) = false;
  Tick loaded_by_ ABSL_GUARDED_BY(mutex_) = 0;
  // A warm start's first hints come before the units exist. These have yet to get theirs.
  std::vector<UnitId> newcomers_ ABSL_GUARDED_BY(mutex_);

  struct Lap {
    std::int64_t number = 0;
    Tick began = 0;
    Bytes missed_before = 0;
    Tick drift_before = 0;  // Launches less position.
    int jumps = 0;
  };
  Lap lap_ ABSL_GUARDED_BY(mutex_);
  Bytes missed_last_lap_ ABSL_GUARDED_BY(mutex_) = 0;
  std::int64_t laps_since_plan_ ABSL_GUARDED_BY(mutex_) = 0;
  std::int64_t patience_ ABSL_GUARDED_BY(mutex_) = 1;  // Laps that a plan gets before its review.

  Learner::Goal goal_ ABSL_GUARDED_BY(mutex_) = Learner::Goal::kRemember;
  Tick lesson_at_ ABSL_GUARDED_BY(mutex_) = -1;  // When the lesson in progress was submitted.
  Tick await_at_ ABSL_GUARDED_BY(mutex_) = 0;
  Tick changed_at_ ABSL_GUARDED_BY(mutex_) = 0;  // When the program last did something new.
  Tick searched_at_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace forefetch
