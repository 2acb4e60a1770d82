// Times launches' reads of far extents, and brings in those that the promotion policy favours.
#pragma once

#include "prefetch/policy/promotion.h"
#include "shim/engines/pinned/far_probe.h"
#include "shim/engines/pinned/movers/placer.h"

namespace forefetch::pinned {

// Every method needs the table's lock held. During a capture, call only `AfterLaunch`.
class Promoter {
 public:
  Promoter(SegmentTable& table, Tiers& tiers, Placer& placer)
      : table_(table), tiers_(tiers), placer_(placer), probe_(MemoryBytesPerNs(tiers.device())) {}

  // For a launch whose segments are reserved, and not yet pinned. May let go of the lock. Returns
  // the bytes that the plan, if there is one, should count as missed.
  Bytes Promote(const Work& work);
  // Bracket the driver's call.
  void BeforeLaunch(const Work& work);
  void AfterLaunch(const Work& work) {
    table_.mutex.AssertHeld();
    probe_.After(work, table_.capturing());
  }
  bool measuring() const { return probe_.measuring(); }

  FarTimes Estimates() const { return probe_.Estimates(tiers_.costs().link_bytes_per_ns); }
  void Forget(Range region) { policy_.Forgive(region.address, region.end()); }

 private:
  Bytes Consider(const Work& work, Span extent, KernelKey reader);
  // The extent's far segments that a drain could move.
  Segments Movable(Span extent) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex);

  SegmentTable& table_;
  Tiers& tiers_;
  Placer& placer_;
  FarProbe probe_;
  Promotion policy_;
};

}  // namespace forefetch::pinned
