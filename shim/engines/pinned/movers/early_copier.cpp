#include "shim/engines/pinned/movers/early_copier.h"

#include "shim/cuda/unlocked.h"
#include "shim/engines/traffic.h"

namespace forefetch::pinned {

void EarlyCopier::Begin() {
  table_.mutex.AssertHeld();
  const Segment* segment = busy() || !checksummer_.can_copy() ? nullptr : table_.NextCopy();
  if (segment == nullptr) return;
  for (const Event& fence : segment->copy_request->fences) {
    if (fence.Query() == Event::Progress::kPending) return;
  }
  // Whatever is pinned goes first to the segments that have to leave now.
  std::optional<Backing> fresh;
  if (segment->contents.copy.empty()) {
    fresh = tiers_.host.TakeIdle(segment->size());
    if (!fresh) return;
  }

  const Backing source = segment->contents.backing;
  Copy& copy = copy_.emplace(Copy{segment, table_.BeginCopy(*segment), tracer::Now()});
  if (fresh) copy.host = std::move(*fresh);
  copy.pending =
      WhileUnlocked(table_.mutex, [&] { return checksummer_.StartCopy(copy.host, source); });
}

bool EarlyCopier::Finish(bool abandon) {
  table_.mutex.AssertHeld();
  if (!copy_) return false;
  const Event::Progress progress = WhileUnlocked(table_.mutex, [&] {
    const auto found =
        copy_->pending && !abandon ? copy_->pending->done.Query() : Event::Progress::kFailed;
    if (found == Event::Progress::kFailed) checksummer_.AwaitCopy();
    return found;
  });
  if (progress == Event::Progress::kPending) return false;

  Copy copy = std::move(*copy_);
  copy_.reset();
  const Segment& segment = *copy.segment;
  if (progress == Event::Progress::kFailed || !copy.pending) {
    tiers_.Give(copy.host);
    table_.EndCopy(segment, {}, std::nullopt);
    return true;
  }
  table_.EndCopy(segment, std::move(copy.host), checksummer_.Result(*copy.pending));
  ProcessCounters().bytes_copied_early += segment.size();
  ReportMove({copy.began_ns, 0, tiers_.device(), segment.place.allocation, segment.place.offset,
              segment.size(), tracer::Direction::kToHost, tracer::MoveCause::kPlan});
  return true;
}

}  // namespace forefetch::pinned
