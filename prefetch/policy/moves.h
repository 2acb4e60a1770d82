// What a policy is told, and what it answers. Both are values: a policy never moves anything, and
// nothing here bears on correctness.
#pragma once

#include <functional>
#include <optional>
#include <span>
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
  std::uint8_t scale = 0;  // Likewise.
  Tick next_use = kNever;  // The plan's prediction, which the pilot fills in.
};

// How things stand at a launch.
struct Readings {
  Bytes capacity = 0;    // Device memory that planned units may fill.
  Bytes missed = 0;      // What launches needed and no move had asked for, since the process began.
  bool pressed = false;  // Memory is short, or expected to be. No plan applies otherwise.
  bool plannable = false;  // The program's memory exceeds the capacity, and may be streamed.
  Bytes live = 0;          // Of the planned units.
  bool steerable =
      false;          // Launches can be held, and their arguments tell enough of what they use.
  Bytes packing = 0;  // Of the capacity, what packed copies and their staging take.
};

// Where a unit is, counting evictions that have been asked for and fetches that have begun.
struct Standing {
  Bytes held = 0;  // Of the capacity.
  Bytes live = 0;
  bool present = false;  // A launch would find all of it on the card.
  bool copied = false;   // It has memory on the host.
  bool stuck = false;    // Moves have no effect on it.
  std::optional<Placement> placement{};
  Bytes packed_on_card = 0;  // The room of a copy that is meant to stay there.
};

struct Census {
  std::vector<Standing> standings;
  FarTimes far_times{};
  double link_bytes_per_ns = Costs().link_bytes_per_ns;
};
using TakeCensus = std::function<Census(std::span<const UnitId>)>;

using Placements = absl::flat_hash_map<UnitId, Placement>;

// What making a plan takes.
struct Survey {
  Bytes capacity = 0;
  Costs costs{};
  FarTimes far_times{};
  absl::flat_hash_set<UnitId> far_units{};
  Packables packables{};
  absl::flat_hash_map<UnitId, Form> forms{};  // See Incumbents.
  // The pilot fills in these two.
  absl::flat_hash_set<UnitId> streamed_units{};
  bool improvised = false;  // The program streams without one, so a plan need not be hasty.
  // Waits a bounded time for the work issued before the survey, then gives the faults not yet
  // reported. Called on the learner's thread. Empty where there are no faults.
  std::function<std::vector<Use>()> faults{};
};

struct Move {
  enum class Kind : std::uint8_t {
    kEvict,  // No launch needs the unit from now until `due`.
    kBring,  // The launch at `due` will need it.
    kCopy,   // It will leave after the launch at `due`, probably as it is now.
    kSpill,  // Its packed copy belongs on the host from now on.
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
  bool improvised = false;                           // Streaming begins or goes on with no plan.
  bool loading = false;                              // And nothing has been used a second time yet.
  std::vector<std::pair<UnitId, Placement>> placed;  // What that changes.
  absl::InlinedVector<Move, 8> list;

  void Bring(UnitId unit, Tick due) { list.push_back({Move::Kind::kBring, unit, due}); }
  void Evict(UnitId unit, Tick due) { list.push_back({Move::Kind::kEvict, unit, due}); }
  void Copy(UnitId unit, Tick due) { list.push_back({Move::Kind::kCopy, unit, due}); }
  void Spill(UnitId unit) { list.push_back({Move::Kind::kSpill, unit, kNever}); }
  bool empty() const { return !stand_down && plan == nullptr && !improvised && list.empty(); }
};

}  // namespace forefetch
