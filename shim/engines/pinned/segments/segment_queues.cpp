// The moves that wait for the movers, and whether the movers may make them.
#include <algorithm>
#include <tuple>

#include "shim/engines/pinned/segments/segment_table.h"

namespace forefetch::pinned {
namespace {

// A stream that has gone quiet never launches its grace. This many launches elsewhere do instead.
constexpr Tick kQuietGrace = 64;

}  // namespace

void SegmentTable::Place(const Segment& segment, std::optional<Placement> placement) {
  Own(segment).placement = placement;
}

void SegmentTable::ForgetPlan() {
  for (const auto& [end, segment] : segments_) segment->placement.reset();
  CancelRequests();
}

void SegmentTable::Follow(const Segment& segment, Move::Kind kind, Tick due) {
  if (!segment.streamable() || !segment.placement) return;
  Own(segment).outlook.Expect(due);
  if (kind == Move::Kind::kBring) {
    // A launch that waits for it has already put it first in line.
    if (segment.waiters > 0 && segment.fetch_due) return;
    if (segment.state != State::kResident || segment.evicting) RequestFetch(segment, due);
    return;
  }
  // Another thread's launch awaits it, and the fetcher would await this eviction.
  if (segment.waiters > 0) return;
  CancelFetch(segment);
  if (!segment.needs_fetch()) RequestEviction(segment);
}

bool SegmentTable::PastGrace(const Segment& segment) const {
  return segment.mentions.Behind(grace_) || now_ - segment.outlook.last_use() >= kQuietGrace;
}

const Segment* SegmentTable::Victim(absl::FunctionRef<bool(const Segment&)> eligible,
                                    bool prefer_large) const {
  const Segment* victim = nullptr;
  std::tuple<bool, double, tracer::AllocationId> best;
  for (const auto& [end, segment] : segments_) {
    if (!segment->displaceable() || !eligible(*segment)) continue;
    // Dead memory goes first, unless the plan expects the allocator to hand it out again.
    const std::tuple rank(segment->dead() && !segment->placement,
                          static_cast<double>(segment->outlook.Distance(now_) + 1) *
                              (prefer_large ? static_cast<double>(segment->extent_size) : 1),
                          ~segment->place.allocation);
    if (victim != nullptr && rank < best) continue;
    victim = segment.get();
    best = rank;
  }
  return victim;
}

void SegmentTable::RequestEviction(const Segment& segment) {
  if (!segment.streamable() || segment.evicting) return;
  in_grace_.push_back(&segment);
  Own(segment).evicting = true;
}

void SegmentTable::CancelEviction(const Segment& segment) {
  if (!std::exchange(Own(segment).evicting, false)) return;
  if (std::exchange(Own(segment).fences, std::nullopt)) {
    std::erase(fenced_, &segment);
    moved.SignalAll();  // A waiting launch may have counted on the room.
  } else {
    std::erase(in_grace_, &segment);
  }
  requested.SignalAll();
}

void SegmentTable::FenceEvictions() {
  if (!may_stream()) return;
  for (auto it = in_grace_.begin(); it != in_grace_.end();) {
    Segment& segment = Own(**it);
    if (segment.state == State::kMoving || segment.in_use() || !PastGrace(segment)) {
      ++it;
      continue;
    }
    if (segment.state == State::kResident) {
      std::vector<Event> fences = segment.mentions.Mark();
      fenced_.push_back(&segment);
      segment.fences = std::move(fences);
    } else {
      segment.evicting = false;
    }
    it = in_grace_.erase(it);
    requested.SignalAll();
  }
}

void SegmentTable::RequestFetch(const Segment& segment, Tick due) {
  if (!segment.streamable()) return;
  CancelFetch(segment);
  fetches_.emplace(due, segment.range.address);
  Own(segment).fetch_due = due;
  Own(segment).missed = false;
  requested.SignalAll();
}

void SegmentTable::DemandFetch(const Segment& segment, Tick launch, bool missed) {
  if (segment.fetch_due != launch - kNever) RequestFetch(segment, launch - kNever);
  Own(segment).missed = missed;
}

void SegmentTable::CancelFetch(const Segment& segment) {
  if (segment.fetch_due) fetches_.erase({*segment.fetch_due, segment.range.address});
  Own(segment).fetch_due.reset();
}

void SegmentTable::CancelRequests() {
  for (const auto& [end, segment] : segments_) {
    segment->evicting = false;
    segment->fences.reset();
    segment->fetch_due.reset();
  }
  in_grace_.clear();
  fenced_.clear();
  fetches_.clear();
  moved.SignalAll();
}

const Segment* SegmentTable::NextEviction() const {
  return fenced_.empty() || fenced_.front()->state == State::kMoving ? nullptr : fenced_.front();
}

const Segment* SegmentTable::NextFetch() {
  while (!fetches_.empty()) {
    const Segment& segment = *At(fetches_.begin()->second);
    // A later segment must not take the room of one that has first to finish leaving.
    if (segment.evicting || segment.state == State::kMoving) return nullptr;
    if (segment.needs_fetch()) return &segment;
    CancelFetch(segment);
  }
  return nullptr;
}

Bytes SegmentTable::Freeing() const {
  Bytes bytes = departing_bytes_;
  for (const Segment* segment : fenced_) bytes += segment->size();
  return bytes;
}

void SegmentTable::AwaitMovers() {
  while (in_flight() > 0) moved.Wait(&mutex);
}

void SegmentTable::StopStreaming() {
  streaming_ = false;
  CancelRequests();
}

void SegmentTable::ForbidStreaming() {
  forbidden_ = true;
  StopStreaming();
}

void SegmentTable::SetCapturing(bool capturing) {
  capturing_ = capturing;
  Wake();
  if (capturing) AwaitMovers();
}

}  // namespace forefetch::pinned
