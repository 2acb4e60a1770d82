// Joins one device's policy to its engine: readings go one way, and moves the other.
#pragma once

#include <optional>
#include <span>

#include "prefetch/policy/pilot.h"
#include "shim/engines/device_engine.h"
#include "shim/memory/unit_map.h"

namespace forefetch {

// Thread-safe. Its lock keeps the engine's moves in the order in which the pilot gave them.
class Steering {
 public:
  Steering(DeviceEngine& engine, const Granularity& granularity, Pilot::Setup setup);

  // Neither makes a CUDA call. A region that is carved up is removed, and added again.
  void Add(const Region& region) ABSL_LOCKS_EXCLUDED(mutex_);
  void Remove(const Region& region) ABSL_LOCKS_EXCLUDED(mutex_);

  // The allocator has taken back these whole segments. It makes no CUDA call either.
  void Abandon(Range segments) ABSL_LOCKS_EXCLUDED(mutex_);
  // Before a region of that size is allocated.
  void MakeWay(Bytes size) ABSL_LOCKS_EXCLUDED(mutex_);

  // Bracket each launch. The first returns the launch's tick.
  Tick BeforeLaunch(KernelKey kernel, double ns, std::span<Need> needs) ABSL_LOCKS_EXCLUDED(mutex_);
  void AfterLaunch(Tick tick) ABSL_LOCKS_EXCLUDED(mutex_);
  // Instead of both, for a launch that uses no unit. Nothing if the policy has to see it.
  std::optional<Tick> LetBy(double ns) ABSL_LOCKS_EXCLUDED(mutex_);
  // After a free, which may have ended the pressure.
  void Reconsider() ABSL_LOCKS_EXCLUDED(mutex_);

  // See Pilot. `set_aside` is the room that small regions will come to take.
  bool WarmStart(Cycle cycle, FarTimes far_times, Bytes set_aside) ABSL_LOCKS_EXCLUDED(mutex_);
  bool ForgetWarmStart() ABSL_LOCKS_EXCLUDED(mutex_);
  void Stop() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void Make(const Moves& moves) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void TakeUp(const Plan& plan, Directions& directions) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Survey TakeSurvey();
  void AddPackables(const Findings& findings, Survey& survey) const;
  Pilot::Setup WithCensus(Pilot::Setup setup);

  DeviceEngine& engine_;
  const Granularity granularity_;
  UnitMap units_;

  absl::Mutex mutex_;
  Pilot pilot_ ABSL_GUARDED_BY(mutex_);
  // The current plan's, for units that have yet to be allocated.
  absl::flat_hash_map<UnitId, Placement> placements_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace forefetch
