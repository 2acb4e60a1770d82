// What a policy is told, and what it answers. Both are values: a policy never calls an engine, and
// nothing here bears on correctness.
#pragma once

#include <functional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "prefetch/model/plan.h"

namespace forefetch {

// A unit that a launch names.
struct Need {
  UnitId unit{};
  Bytes size = 0;
  bool doubtful = false;
  Bytes extent = 0;        // See Use.
  Tick next_use = kNever;  // The plan's prediction, which the pilot fills in.
};

// How things stand at a launch.
struct Readings {
  Bytes capacity = 0;    // Device memory that planned units may fill.
  Bytes missed = 0;      // What launches needed and no move had asked for, since the process began.
  bool pressed = false;  // Memory is short, or expected to be. No plan applies otherwise.
  bool plannable = false;  // The program's memory exceeds the capacity, and may be streamed.
};

// What making a plan takes.
struct Survey {
  Bytes capacity = 0;
  Costs costs{};
  FarTimes far_times{};
  absl::flat_hash_set<UnitId> far_units{};
  // Waits a bounded time for the work issued before the survey, then gives the faults not yet
  // reported. Called on the learner's thread. Empty where there are no faults.
  std::function<std::vector<Use>()> faults{};
};

struct Move {
  enum class Kind : std::uint8_t {
    kEvict,  // No launch needs the unit from now until `due`.
    kBring,  // The launch at `due` will need it.
  };

  Kind kind;
  UnitId unit;
  Tick due;
};

// To be carried out in the order of the fields. Moves may repeat, and may name units that are gone.
struct Moves {
  bool stand_down = false;  // The plan so far no longer applies.
  // Takes over, or starts afresh. Units that it lacks belong off the card. Valid until the policy
  // is called again.
  const Plan* plan = nullptr;
  absl::InlinedVector<Move, 8> list;

  void Bring(UnitId unit, Tick due) { list.push_back({Move::Kind::kBring, unit, due}); }
  void Evict(UnitId unit, Tick due) { list.push_back({Move::Kind::kEvict, unit, due}); }
  bool empty() const { return !stand_down && plan == nullptr && list.empty(); }
};

}  // namespace forefetch
