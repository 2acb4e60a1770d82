#include "shim/engines/pinned/pinned_engine.h"

#include <algorithm>

#include "base/counters.h"

namespace forefetch::pinned {

PinnedEngine::PinnedEngine(const EngineSetup& setup, HostLedger& ledger, const Options& options)
    : setup_(setup),
      fixed_placement_(options.far_only),
      ledger_(ledger),
      tiers_(setup.device, ledger) {
  const absl::MutexLock lock(&table_.mutex);
  if (options.far_only || options.no_stream) table_.ForbidStreaming();
  UpdateLimit();
}

PinnedEngine::~PinnedEngine() {
  Stop();
  const absl::MutexLock lock(&table_.mutex);
  table_.ForEach([&](const Segment& segment) {
    if (segment.pins == 0) mapper_.Destroy(Claim(table_, segment));
  });
  ProcessCounters().device_bytes -= plain_bytes_;  // Their context frees them.
}

void PinnedEngine::Revive(Span tensor) {
  if (fixed_placement_) return;
  const absl::MutexLock lock(&table_.mutex);
  table_.Revive(tensor, IsBulky(tensor.range.size, tiers_.card.limit()));
  // The next launch backs them, whether or not it names them.
  if (!table_.unbacked().empty()) Press();
}

void PinnedEngine::Abandon(Span segments) {
  if (fixed_placement_) return;
  const absl::MutexLock lock(&table_.mutex);
  table_.Abandon(segments);
}

void PinnedEngine::Spare(Span tensor) {
  const absl::MutexLock lock(&table_.mutex);
  table_.Spare(tensor);
}

Readings PinnedEngine::Read() const {
  const absl::MutexLock lock(&table_.mutex);
  const Bytes limit = tiers_.card.limit();
  return {.capacity = Minus(limit, table_.totals().fixed),
          .missed = streamer_.missed(),
          .pressed = pressure_.on(),
          .plannable = pressure_.overflowed() && !table_.streaming_forbidden() &&
                       table_.totals().all > limit};
}

Findings PinnedEngine::Inspect() {
  const absl::MutexLock lock(&table_.mutex);
  Findings findings{tiers_.costs(), promoter_.Estimates()};
  table_.ForEach([&](const Segment& segment) {
    if (segment.state == State::kFar) findings.far_segments.push_back(segment.range.address);
  });
  return findings;
}

bool PinnedEngine::Plannable(Span span) const {
  if (!table_.any_unstreamable()) return true;
  const absl::MutexLock lock(&table_.mutex);
  return std::ranges::any_of(table_.In(span), &Segment::streamable);
}

void PinnedEngine::Direct(const Directions& directions) {
  const absl::MutexLock lock(&table_.mutex);
  // Without pressure launches go unexamined, so nothing may be unmapped.
  if (pressure_.on()) streamer_.Direct(directions);
}

void PinnedEngine::AnticipatePressure() {
  const absl::MutexLock lock(&table_.mutex);
  pressure_.Anticipate();
}

void PinnedEngine::AdmitPeer(CUdevice peer) {
  const absl::MutexLock lock(&table_.mutex);
  if (!tiers_.AddAccessor(peer)) return;
  // A move under way maps for the old list, so it must end first.
  const SegmentTable::Hold hold(table_);
  while (table_.Any([](const Segment& segment) { return segment.state == State::kMoving; }))
    table_.moved.Wait(&table_.mutex);
  table_.ForEach([&](const Segment& segment) {
    if (segment.mapped()) Grant(segment.range.address, segment.size(), {&peer, 1});
  });
}

void PinnedEngine::NoteLaunchesSeen() {
  const absl::MutexLock lock(&table_.mutex);
  launches_seen_ = true;
}

void PinnedEngine::SetCapturing(bool capturing) {
  const absl::MutexLock lock(&table_.mutex);
  table_.SetCapturing(capturing);
}

void PinnedEngine::ForgetStream(CUstream stream) {
  const absl::MutexLock lock(&table_.mutex);
  table_.ForgetStream(stream);
}

}  // namespace forefetch::pinned
