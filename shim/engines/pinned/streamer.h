// Takes up a plan, has the movers follow it, and lays it down.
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
  Streamer(CUcontext context, SegmentTable& table, Tiers& tiers, Placer& placer)
      : context_(context), table_(table), tiers_(tiers), placer_(placer), mapper_(table, tiers) {}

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

  void NoteMissed(Bytes bytes) { missed_ += bytes; }
  Bytes missed() const { return missed_; }

  // Ends the movers' threads for good.
  void Stop();

 private:
  enum class Change : std::uint8_t { kNone, kArrange, kStandDown };

  bool StartMovers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex);
  bool Arrange() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex);
  void Rearrange(const Placer::Drain& drain, const Segment& segment);
  void MapEverything() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex);
  bool EvictForFetch(const Segment& segment) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex);

  CUcontext context_;
  SegmentTable& table_;
  Tiers& tiers_;
  Placer& placer_;
  const Mapper mapper_;
  std::unique_ptr<Fetcher> fetcher_;
  std::unique_ptr<Evictor> evictor_;
  Change change_ = Change::kNone;
  std::unique_ptr<SegmentTable::Hold> until_changed_;
  bool launches_seen_ = false;
  bool has_streamed_ = false;
  Bytes missed_ = 0;
};

}  // namespace forefetch::pinned
