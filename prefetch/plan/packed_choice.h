// Chooses what to keep packed, and where, for a cycle that the link holds back.
#pragma once

#include "prefetch/plan/price.h"

namespace forefetch {

// What packing all of the plan's units that can be would save.
Bytes PossibleSaving(const Plan& plan, const Packables& packables);

// `plan` has the best schedule of raw units. Replaces that if packing is predicted to be faster.
//
// Packed on the host, a unit crosses the link sooner. Packed on the card it does not cross at all,
// but frees only a part of its room, so more units must move. The lap's time therefore falls with
// the room given to packed units until the link keeps up, and then rises.
void ConsiderPacking(Plan& plan, const Timeline& timeline, const Costs& costs,
                     const Packables& packables, const Incumbents& now);

}  // namespace forefetch
