// Brings away blocks to the card, soonest needed first, as room allows.
#pragma once

#include <deque>

#include "shim/engines/pinned/movers/mover.h"

namespace forefetch::pinned {

// A block is filled through its chunks' aliases and mapped only afterwards, so a stray access
// faults instead of reading half a block.
class Fetcher final : public Mover {
 public:
  explicit Fetcher(Residency& residency) : Mover(residency) {}

 private:
  struct Transfer {
    Block* block;
    tracer::MoveCause cause;
    std::uint64_t began_ns;
    Event start;
    Event end;
  };

  Outcome Begin() override;
  Outcome Advance() override;
  Block* NextInLine() const;
  void Abandon(Block& block);

  std::deque<Transfer> transfers_;
};

}  // namespace forefetch::pinned
