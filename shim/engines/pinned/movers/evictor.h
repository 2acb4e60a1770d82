// Takes segments off the card once the GPU is past their last use.
#pragma once

#include <list>

#include "shim/engines/pinned/movers/early_copier.h"
#include "shim/engines/pinned/movers/mover.h"
#include "shim/engines/pinned/movers/packer.h"
#include "shim/engines/pinned/movers/pinner.h"
#include "shim/engines/pinned/movers/sampler.h"
#include "shim/engines/pinned/movers/spiller.h"
#include "shim/engines/pinned/movers/table_search.h"

namespace forefetch::pinned {

// A segment is unmapped first, so that nothing can change it afterwards. Its write-back is skipped
// only if it is dead, or if the checksum then taken equals that of its copy. One that is to be
// packed gets a new copy on the card instead.
class Evictor final : public Mover {
 public:
  Evictor(SegmentTable& table, Tiers& tiers, Pinner& pinner, TableSearch& search,
          Bytes staging_bytes)
      : Mover(table, tiers), pinner_(pinner), search_(search), checksummer_(staging_bytes) {
    if (!tiers.codec) return;
    sampler_.emplace(table, tiers);
    packer_.emplace(table, tiers);
  }

 private:
  struct Departure {
    Claim claim;
    std::uint64_t began_ns;
    std::optional<Checksummer::Pending> checksum{};
    std::optional<Event> written{};
    std::optional<Packer::Attempt> attempt{};
    bool attempt_failed = false;
    bool failed = false;
  };

  Outcome Begin() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  Outcome Advance() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  void Abandon() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  Outcome BeginDeparture() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  Bytes RoomToPack(const Segment& segment) const {
    return packer_ && checksummer_.can_copy() ? packer_->RoomFor(segment) : 0;
  }
  bool FetcherHasWork() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  // Whether that much is idle, or can be made so without pinning.
  bool FindHostMemory(Bytes size) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  // The first that need not wait for host memory to be pinned, or for room to be packed in.
  const Segment* NextToLeave() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  void Depart(const Segment& segment) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  // Asking again would fail again, so the segment is left to drains from now on.
  void Refuse(const Segment& segment, const char* why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  // These two run without the lock. The second returns whether the departure is over.
  void WriteBack(Departure& departure) const;
  bool Poll(Departure& departure) const;
  void FinishFirst() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  // Returns whether the segment differs from its copy.
  bool NoteDigest(const Departure& departure, const std::optional<Digest>& digest)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);
  // Maps an unmapped segment again, which has no good copy.
  void TurnBack(const Claim& claim) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);

  Pinner& pinner_;
  TableSearch& search_;
  Checksummer checksummer_;
  EarlyCopier copier_{table, tiers, checksummer_};
  std::optional<Sampler> sampler_;
  std::optional<Packer> packer_;
  Spiller spiller_{table, tiers, link()};
  std::optional<Event> awaited_;  // A fence that was pending when it was last polled.
  std::list<Departure> departures_;
};

}  // namespace forefetch::pinned
