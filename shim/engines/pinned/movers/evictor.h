// Takes segments off the card once the GPU is past their last use.
#pragma once

#include <list>

#include "shim/engines/pinned/movers/checksum.h"
#include "shim/engines/pinned/movers/mover.h"

namespace forefetch::pinned {

// A segment is unmapped first, so that nothing can change it afterwards. Its write-back is skipped
// only if it is dead, or if the checksum then taken equals that of its host copy.
class Evictor final : public Mover {
 public:
  Evictor(SegmentTable& table, Tiers& tiers) : Mover(table, tiers) {}

 private:
  struct Departure {
    Claim claim;
    std::uint64_t began_ns;
    std::optional<Checksummer::Pending> checksum{};
    std::optional<Event> written{};
    bool failed = false;
  };

  Outcome Begin() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  Outcome Advance() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  void Abandon() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  bool FetcherHasWork() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  void Depart(const Segment& segment) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  // Asking again would fail again, so the segment is left to drains from now on.
  void Refuse(const Segment& segment, const char* why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  // These two run without the lock. The second returns whether the departure is over.
  void WriteBack(Departure& departure) const;
  bool Poll(Departure& departure) const;
  void FinishFirst() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);

  Checksummer checksummer_;
  std::list<Departure> departures_;
};

}  // namespace forefetch::pinned
