#include "shim/engines/pinned/movers/spiller.h"

#include "base/log.h"
#include "shim/cuda/unlocked.h"
#include "shim/engines/traffic.h"

namespace forefetch::pinned {

bool Spiller::Begin() {
  table_.mutex.AssertHeld();
  const Segment* segment = busy() ? nullptr : table_.NextSpill();
  if (segment == nullptr) return false;
  const bool worthless = table_.Worthless(*segment);
  Claim claim(table_, *segment, SegmentTable::Errand::kCopy);
  if (worthless) return mapper_.Discard(claim);

  Spill& spill = spill_.emplace(Spill{std::move(claim), tracer::Now()});
  const Contents& contents = spill.claim.contents();
  // Chunks were pinned to suit raw sizes, and pinning others would hold up every eviction.
  const Bytes size = tiers_.host.IdleFit(contents.packing->footprint(), segment->size());
  spill.host = mapper_.Take(Tier::kHost, size, Purpose::kCopy).value_or(Backing());
  WhileUnlocked(table_.mutex, [&] {
    if (!spill.host.empty() && CopyChunks(spill.host, contents.copy, link_.get(),
                                          contents.packing->stored) == CUDA_SUCCESS) {
      spill.done = Event::Record(link_.get());
    }
  });
  return true;
}

bool Spiller::Finish(bool abandon) {
  table_.mutex.AssertHeld();
  if (!spill_) return false;
  const Event::Progress progress = WhileUnlocked(
      table_.mutex, [&] { return link_.Poll(abandon ? std::nullopt : spill_->done); });
  if (progress == Event::Progress::kPending) return false;

  Spill spill = std::move(*spill_);
  spill_.reset();
  const Segment& segment = spill.claim.segment();
  Contents& contents = spill.claim.contents();
  if (progress == Event::Progress::kFailed) {
    FOREFETCH_WARN_ONCE("could not move packed data to host memory; it stays on the GPU");
    tiers_.Give(spill.host);
    table_.Ground(segment);
    return true;
  }
  contents.copy.swap(spill.host);
  tiers_.Give(spill.host);
  ReportMove({spill.began_ns, 0, tiers_.device(), segment.place.allocation, segment.place.offset,
              contents.packing->stored, tracer::Direction::kToHost, tracer::MoveCause::kPlan, false,
              true});
  return true;
}

}  // namespace forefetch::pinned
