// What the planner and the replayer ask of an engine. Nothing here bears on correctness: that is
// the business of the calls that bracket each launch (shim/engines/device_engine.h).
#pragma once

#include <vector>

#include "absl/container/flat_hash_set.h"
#include "prefetch/model/plan.h"

namespace forefetch {

// Thread-safe. Hints never block, may be repeated, and may name units that no longer exist.
class Engine {
 public:
  virtual ~Engine() = default;

  // Device memory that planned units may fill.
  virtual Bytes Capacity() const = 0;
  // Whether the program's memory exceeds that, so that a plan could help.
  virtual bool Oversubscribed() const = 0;
  virtual Costs MoveCosts() const = 0;
  virtual FarTimes MeasuredFarTimes() const { return {}; }
  virtual absl::flat_hash_set<UnitId> FarUnits() const { return {}; }
  // Bytes that launches needed and no hint had asked for, since the process began.
  virtual Bytes MissedBytes() const = 0;

  // A plan takes over, or starts afresh. Units that it lacks belong off the card.
  virtual void Arrange(const Plan& plan) = 0;
  // No plan applies any more.
  virtual void StandDown() = 0;
  // The launch at `due` will need the unit.
  virtual void Bring(UnitId unit, Tick due) = 0;
  // No launch needs the unit from now until `due`.
  virtual void Evict(UnitId unit, Tick due) = 0;

  // Ends a run of hints, which the engine may have held back in order to merge them.
  virtual void Commit() {}
  // False for the baseline that only replays the order of uses, and leaves eviction to the driver.
  virtual bool KeepsResidentSet() const { return true; }

  // Engines that see page faults override the rest.
  virtual bool SeesFaults() const { return false; }
  // Called on a launching thread: marks the work issued so far.
  virtual void MarkProgress() {}
  // Called on the learner's thread. Waits a bounded time for the marked work, then returns the
  // faults not yet reported.
  virtual std::vector<Use> CollectFaults() { return {}; }
};

}  // namespace forefetch
