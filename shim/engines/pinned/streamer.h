// Starts streaming, has the movers follow a policy, and stops it.
#pragma once

#include <memory>
#include <optional>

#include "shim/engines/pinned/movers/evictor.h"
#include "shim/engines/pinned/movers/fetcher.h"
#include "shim/engines/pinned/movers/placer.h"

namespace forefetch::pinned {

// Says, once, that streaming may be the cause of an illegal address, and how to turn it off.
void ExplainIllegalAddress();

// Every method but `Stop` needs the table's lock held. All but `Direct` may let go of it.
class Streamer {
 public:
  Streamer(const EngineSetup& setup, SegmentTable& table, Tiers& tiers, Placer& placer,
           Pinner& pinner, TableSearch& search, bool packs)
      : setup_(setup),
        table_(table),
        tiers_(tiers),
        placer_(placer),
        pinner_(pinner),
        search_(search),
        mapper_(table, tiers),
        packs_(packs) {}

  // Never waits: a change of plan is left for `Settle`, and until then the moves only queue.
  void Direct(const Directions& directions);
  // Before a launch. A warm start's plan comes before the first kernel, and must wait for it.
  void Settle(bool launches_seen);
  // Whether a change of plan awaits `Settle`, for which it holds the movers.
  bool changing() const { return until_changed_ != nullptr; }
  // Ends streaming once everything live is resident.
  void Dismiss();
  // Waits for an unmapped segment's fetch to begin. False if it cannot be fetched.
  bool AwaitFetch(const Segment& segment, const Work& work);
  // Has the evictor free that much of the card if it can, which needs no drain.
  void Vacate(Bytes wanted);

  void NoteMissed(Bytes bytes) { missed_ += bytes; }
  // The device memory that starting the movers took.
  Bytes own_bytes() const { return own_bytes_; }
  bool packs() const { return packs_; }
  Bytes missed() const { return missed_; }

  // Ends the movers' threads for good.
  void Stop();

 private:
  enum class Change : std::uint8_t { kNone, kArrange, kStandDown };

  void LoadCodec() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex);
  bool StartMovers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex);
  bool Arrange() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex);
  void Rearrange(const Placer::Drain& drain, const Segment& segment);
  void MapEverything() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex);
  bool IsMisplaced(const Segment& segment) const;
  // False if no move came in all that time.
  bool AwaitMove() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex);
  const Segment* ChooseVictim() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex);
  bool Spill() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex);
  bool EvictFor(Bytes wanted) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex);

  const EngineSetup& setup_;
  SegmentTable& table_;
  Tiers& tiers_;
  Placer& placer_;
  Pinner& pinner_;
  TableSearch& search_;
  const Mapper mapper_;
  bool packs_;
  std::unique_ptr<Fetcher> fetcher_;
  std::unique_ptr<Evictor> evictor_;
  Change change_ = Change::kNone;
  std::unique_ptr<SegmentTable::Hold> until_changed_;
  bool launches_seen_ = false;
  bool under_plan_ = false;
  bool has_streamed_ = false;
  std::uint64_t departed_ = 0;   // As of the latest wait for a move.
  std::int64_t vain_waits_ = 0;  // Since the evictor last got a segment out.
  Bytes missed_ = 0;
  Bytes own_bytes_ = 0;
};

}  // namespace forefetch::pinned
