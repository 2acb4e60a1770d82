// What stays on the card through a cycle, what is read from the host, and what moves when.
#pragma once

#include <optional>
#include <vector>

#include "prefetch/model/packing.h"

namespace forefetch {

enum class Placement : std::uint8_t { kResident, kStreamed, kFar };

struct Plan {
  struct Unit {
    UnitId id;
    Bytes size;
    Placement placement;
    double far_ns = 0;       // For a far unit, the time of the kernels that read it in one cycle.
    Form form = Form::kRaw;  // For a streamed one.
  };

  // One round trip. `evict_after` lies within the cycle; the other ticks may lie in the next lap.
  struct Absence {
    UnitId unit;
    Bytes size;
    Tick evict_after;    // The last launch that uses the unit, or the first after it dies.
    Tick bring_after;    // Once this launch is issued, evictions have made room for it.
    Tick due;            // The next launch that uses it.
    bool blank = false;  // It is dead meanwhile, so nothing crosses the link.
    Form form = Form::kRaw;
    Bytes stored = 0;  // If it is packed.

    Bytes traffic() const {
      if (blank || form == Form::kPackedOnCard) return 0;
      return form == Form::kRaw ? size : stored;
    }
  };

  Cycle cycle;
  Bytes capacity = 0;
  std::vector<Unit> units;        // Every unit of the cycle.
  std::vector<Absence> absences;  // In order of `due`, modulo the cycle.
  Bytes slack = 0;                // Room kept for transfers to run ahead of the kernels.
  Bytes bytes_per_cycle = 0;      // Fetched across the link.
  Bytes restored_per_cycle = 0;   // The raw size of all that is fetched or unpacked.
  Bytes packed_on_card = 0;       // The room that packed units take,
  Bytes staging = 0;              // and that in which others arrive from the host.
  // It is worth making again when much more or much less can be packed.
  bool depends_on_packing = false;
  Bytes possible_saving = 0;  // By packing, as far as was known.
  // If the cycle lasts that much longer, a faster plan will be worth the moves of changing to it.
  std::optional<std::int64_t> laps_until_review{};

  bool packs() const { return packed_on_card + staging > 0; }
  Bytes BytesPlaced(Placement placement) const {
    Bytes total = 0;
    for (const Unit& unit : units) total += unit.placement == placement ? unit.size : 0;
    return total;
  }
  // Their raw size.
  Bytes BytesIn(Form form) const {
    Bytes total = 0;
    for (const Unit& unit : units)
      total += unit.placement == Placement::kStreamed && unit.form == form ? unit.size : 0;
    return total;
  }
};

}  // namespace forefetch
