// Takes blocks off the card once the GPU is past their last use.
#pragma once

#include <list>

#include "shim/engines/pinned/movers/mover.h"

namespace forefetch::pinned {

// A block is unmapped first, so that nothing can change it afterwards. Its write-back is skipped
// only if the checksum then taken equals that of its host copy.
class Evictor final : public Mover {
 public:
  explicit Evictor(Residency& residency) : Mover(residency) {}

 private:
  struct Departure {
    Block* block;
    std::uint64_t began_ns;
    std::optional<Checksummer::Pending> checksum;
    std::optional<Event> written;
    bool failed = false;
  };

  Outcome Begin() override;
  Outcome Advance() override;
  bool Depart(Block& block);
  void WriteBack(Departure& departure) const;
  // Returns whether the departure is over. Runs without the lock.
  bool Poll(Departure& departure) const;
  void Finish(const Departure& departure);

  Checksummer checksummer_;
  std::list<Departure> departures_;
};

}  // namespace forefetch::pinned
