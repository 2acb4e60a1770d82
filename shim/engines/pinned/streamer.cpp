#include "shim/engines/pinned/streamer.h"

#include "base/log.h"
#include "shim/engines/traffic.h"

namespace forefetch::pinned {
namespace {

bool IsMisplaced(const Segment& segment) {
  return segment.streamable() && segment.state != State::kEmpty &&
         segment.belongs_off_card() != (segment.state == State::kFar);
}

}  // namespace

void ExplainIllegalAddress() {
  FOREFETCH_WARN_ONCE(
      "a kernel used an illegal address while data was being streamed. If the program builds "
      "pointer tables on the GPU and follows them later, run it with --no-stream");
}

void Streamer::Stop() {
  {
    const absl::MutexLock lock(&table_.mutex);
    table_.ForbidStreaming();
    change_ = Change::kNone;
    until_changed_.reset();
  }
  if (fetcher_) fetcher_->Stop();
  if (!evictor_) return;
  evictor_->Stop();
  if (Cuda().StreamQuery(evictor_->stream()) == CUDA_ERROR_ILLEGAL_ADDRESS) ExplainIllegalAddress();
}

void Streamer::Direct(const Directions& directions) {
  table_.mutex.AssertHeld();
  if (table_.streaming_forbidden()) return;
  if (directions.stand_down || directions.new_plan) {
    table_.ForgetPlan();
    if (!until_changed_) until_changed_ = std::make_unique<SegmentTable::Hold>(table_);
    change_ = directions.new_plan ? Change::kArrange : Change::kStandDown;
  }
  for (const auto& [span, placement] : directions.placed) {
    for (const Segment* segment : table_.In(span)) table_.Place(*segment, placement);
  }
  for (const auto& [kind, span, due] : directions.hints) {
    for (const Segment* segment : table_.In(span)) table_.Follow(*segment, kind, due);
  }
}

void Streamer::Settle(bool launches_seen) {
  table_.mutex.AssertHeld();
  launches_seen_ = launches_seen;
  if (table_.capturing()) return;
  // A mover has failed.
  if (table_.streaming_forbidden() && std::exchange(has_streamed_, false)) MapEverything();
  if (change_ == Change::kNone || (change_ == Change::kArrange && !launches_seen)) return;
  const std::unique_ptr<SegmentTable::Hold> hold = std::move(until_changed_);
  const bool arrange = std::exchange(change_, Change::kNone) == Change::kArrange;
  if (arrange && Arrange()) return;
  // The pilot answers misses by arranging again.
  if (arrange) missed_ += kGranule;
  table_.StopStreaming();
  MapEverything();
}

void Streamer::Dismiss() {
  table_.mutex.AssertHeld();
  table_.StopStreaming();
  table_.ForgetPlan();
  change_ = Change::kNone;
  until_changed_.reset();
}

bool Streamer::StartMovers() {
  if (!fetcher_) {
    fetcher_ = std::make_unique<Fetcher>(table_, tiers_);
    evictor_ = std::make_unique<Evictor>(table_, tiers_);
    if (!fetcher_->Start(context_, "ff-fetch") || !evictor_->Start(context_, "ff-evict"))
      table_.ForbidStreaming();
  }
  has_streamed_ = true;
  return evictor_ && !table_.streaming_forbidden();
}

bool Streamer::Arrange() {
  if (table_.streaming() && !table_.Any(IsMisplaced)) return true;
  // The drain also covers the launches made before streams were tracked.
  const Placer::Drain drain(placer_);
  if (!drain || table_.streaming_forbidden() || !StartMovers()) return false;
  table_.ForEach([&](const Segment& segment) { Rearrange(drain, segment); });
  table_.StartStreaming();
  return table_.streaming();
}

void Streamer::Rearrange(const Placer::Drain& drain, const Segment& segment) {
  table_.mutex.AssertHeld();
  if (!segment.streamable() || segment.pins > 0) return;
  if (segment.on_host() && table_.MayDiscard(segment)) {
    mapper_.Discard(Claim(table_, segment));
  } else if (segment.belongs_off_card()) {
    if (segment.state == State::kAway) {
      mapper_.MapInPlace(segment);
    } else {
      placer_.PutOut(drain, segment);
    }
  } else if (segment.state == State::kFar && table_.PastGrace(segment)) {
    const Claim claim(table_, segment);
    Contents& contents = claim.contents();
    if (Unmap(segment.range.address, contents.backing) == CUDA_SUCCESS)
      contents = {.copy = std::move(contents.backing)};
  } else if (segment.state == State::kResident && segment.placement == Placement::kResident) {
    mapper_.DropCopy(Claim(table_, segment));
  }
}

void Streamer::MapEverything() {
  table_.AwaitMovers();
  table_.ForEach([&](const Segment& segment) {
    if (segment.state == State::kAway) mapper_.MapInPlace(segment);
  });
}

bool Streamer::AwaitFetch(const Segment& segment, const Work& work) {
  table_.mutex.AssertHeld();
  const auto fetching = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    return table_.streaming() && !table_.capturing() && segment.streamable();
  };
  if (!fetching()) return false;
  const std::uint64_t since_ns = tracer::Now();
  const bool miss = !segment.fetch_due;
  if (miss) missed_ += segment.size();

  bool hopeful = true;
  while (hopeful && segment.needs_fetch() && fetching()) {
    Settle(launches_seen_);
    if (!segment.needs_fetch() || !fetching()) break;
    table_.DemandFetch(segment, work.tick, miss);
    const std::uint64_t moves_done = table_.moves_done();
    hopeful = EvictForFetch(segment) && (!table_.moved.WaitWithTimeout(&table_.mutex, kPatience) ||
                                         table_.moves_done() != moves_done);
  }
  if (miss) ReportMiss(work, segment.place, segment.size(), since_ns);
  return !segment.needs_fetch();
}

// Sees to it that the evictions under way leave room for the segment. False if none can.
bool Streamer::EvictForFetch(const Segment& segment) {
  if (table_.holds() > 0) return true;
  while (true) {
    table_.FenceEvictions();
    if (tiers_.card.used() + segment.size() <= tiers_.card.limit() + table_.Freeing()) return true;
    const Segment* victim = table_.Victim(
        [&](const Segment& other) {
          table_.mutex.AssertHeld();
          return other.streamable() && !other.evicting && table_.PastGrace(other);
        },
        false);
    if (victim == nullptr) return table_.in_flight() > 0;
    table_.RequestEviction(*victim);
    // A streamed segment is in the way only for now, and is fetched again in its turn.
    if (victim->outlook.due() > table_.now() && (victim->placement || !victim->dead()))
      table_.RequestFetch(*victim, victim->outlook.due());
    missed_ += kGranule;
  }
}

}  // namespace forefetch::pinned
