// Takes segments off the card once the GPU is past their last use.
#pragma once

#include <list>

#include "shim/engines/pinned/movers/early_copier.h"
#include "shim/engines/pinned/movers/mover.h"
#include "shim/engines/pinned/movers/pinner.h"
#include "shim/engines/pinned/movers/table_search.h"

namespace forefetch::pinned {

// A segment is unmapped first, so that nothing can change it afterwards. Its write-back is skipped
// only if it is dead, or if the checksum then taken equals that of its host copy.
class Evictor final : public Mover {
 public:
  Evictor(SegmentTable& table, Tiers& tiers, Pinner& pinner, TableSearch& search,
          Bytes staging_bytes)
      : Mover(table, tiers), pinner_(pinner), search_(search), checksummer_(staging_bytes) {}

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
  // Whether that much is idle, or can be made so without pinning.
  bool FindHostMemory(Bytes size) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  // The first that need not wait for host memory to be pinned.
  const Segment* NextToLeave() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  void Depart(const Segment& segment) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  // Asking again would fail again, so the segment is left to drains from now on.
  void Refuse(const Segment& segment, const char* why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  // These two run without the lock. The second returns whether the departure is over.
  void WriteBack(Departure& departure) const;
  bool Poll(Departure& departure) const;
  void FinishFirst() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);

  Pinner& pinner_;
  TableSearch& search_;
  Checksummer checksummer_;
  EarlyCopier copier_{table, tiers, checksummer_};
  std::list<Departure> departures_;
};

}  // namespace forefetch::pinned
