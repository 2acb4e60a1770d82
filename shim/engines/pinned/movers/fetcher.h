// Brings segments to the card, soonest needed first, as room allows.
#pragma once

#include <deque>

#include "shim/engines/pinned/movers/mover.h"

namespace forefetch::pinned {

// A segment is filled through its chunks' aliases and mapped only afterwards, so a stray access
// faults instead of reading half of it.
class Fetcher final : public Mover {
 public:
  Fetcher(SegmentTable& table, Tiers& tiers) : Mover(table, tiers) {}

 private:
  struct Transfer {
    Claim claim;
    tracer::MoveCause cause;
    std::uint64_t began_ns;
    Event start{};
    Event end{};
  };

  Outcome Begin() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  Outcome Advance() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  void Abandon() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  void ReadFarInstead(Claim claim) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);

  std::deque<Transfer> transfers_;
};

}  // namespace forefetch::pinned
