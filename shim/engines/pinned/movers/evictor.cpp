#include "shim/engines/pinned/movers/evictor.h"

#include <algorithm>

#include "base/log.h"
#include "shim/cuda/unlocked.h"
#include "shim/engines/traffic.h"

namespace forefetch::pinned {
namespace {

constexpr std::size_t kMostInFlight = 6;
static_assert(kMostInFlight <= Checksummer::kSlots);
constexpr int kAlwaysDirty = 4;

}  // namespace

bool Evictor::FetcherHasWork() {
  const Segment* next = table.NextFetch();
  return table.arriving() > 0 || (next != nullptr && next->size() <= tiers.card.room());
}

Mover::Outcome Evictor::Begin() {
  const Segment* segment = departures_.size() < kMostInFlight ? table.NextEviction() : nullptr;
  if (segment == nullptr) return Outcome::kIdle;
  // Pinning is slow, and fetches of segments that come to stay give back host memory.
  const Bytes idle_host = Minus(tiers.host.held(), tiers.host.used());
  const bool must_pin = segment->contents.copy.empty() && idle_host < segment->size();
  if (must_pin && !segment->dead() && FetcherHasWork()) return Outcome::kIdle;
  Event::Progress progress = Event::Progress::kDone;
  for (const Event& fence : *segment->fences) {
    if (progress == Event::Progress::kDone) progress = fence.Query();
  }
  if (progress == Event::Progress::kPending) return Outcome::kAwaitsGpu;

  table.CancelEviction(*segment);
  if (progress == Event::Progress::kDone) {
    Depart(*segment);
  } else {
    Refuse(*segment, "");
  }
  return Outcome::kProgressed;
}

void Evictor::Refuse(const Segment& segment, const char* why) {
  FOREFETCH_WARN_ONCE("could not stream data off the GPU, so it stays mapped%s", why);
  table.Ground(segment);
}

void Evictor::Depart(const Segment& segment) {
  // Rule 8: a drain came before streaming, and every stream that has named it since is past it.
  const bool dead = segment.dead();
  Claim claim(table, segment, SegmentTable::Errand::kDeparture);
  if (dead) {
    if (!mapper.Discard(claim)) Refuse(segment, "");
    return;
  }
  Contents& contents = claim.contents();
  if (contents.copy.empty())
    contents.copy = mapper.Take(Tier::kHost, segment.size()).value_or(Backing());
  if (contents.copy.empty()) {
    Refuse(segment, "; streaming needs host memory beyond the overflow: see --host-budget");
    return;
  }
  Departure& departure = departures_.emplace_back(Departure{std::move(claim), tracer::Now()});
  {
    const Unlocked unlocked(table.mutex);
    if (Unmap(segment.range.address, contents.backing) == CUDA_SUCCESS) {
      contents.mapped = false;
      departure.checksum = checksummer_.Start(contents.backing);
      // Data that changes every time has probably changed again, so its copy need not wait.
      if (!departure.checksum || !contents.copy_digest || contents.dirty_streak >= kAlwaysDirty)
        WriteBack(departure);
      return;
    }
  }
  Refuse(segment, "");
  departures_.pop_back();
}

void Evictor::WriteBack(Departure& departure) const {
  const Contents& contents = departure.claim.contents();
  departure.failed = CopyChunks(contents.copy, contents.backing, stream()) != CUDA_SUCCESS;
  departure.written = Event::Record(stream());
}

bool Evictor::Poll(Departure& departure) const {
  if (departure.checksum) {
    const Event::Progress progress = departure.checksum->done.Query();
    if (progress == Event::Progress::kPending) return false;
    if (progress == Event::Progress::kFailed) departure.checksum.reset();
  }
  if (!departure.written) {
    if (departure.checksum &&
        checksummer_.Result(*departure.checksum) == departure.claim.contents().copy_digest) {
      return true;
    }
    WriteBack(departure);
  }
  const Event::Progress progress = departure.written.value_or(Event()).Query();
  if (progress == Event::Progress::kFailed) {
    departure.failed |= Cuda().StreamSynchronize(stream()) != CUDA_SUCCESS;
  }
  return progress != Event::Progress::kPending;
}

Mover::Outcome Evictor::Advance() {
  if (departures_.empty()) return Outcome::kIdle;
  // In order, since checksum slots are reused in turn.
  {
    const Unlocked unlocked(table.mutex);
    if (!Poll(departures_.front())) return Outcome::kAwaitsGpu;
  }
  FinishFirst();
  return Outcome::kProgressed;
}

void Evictor::Abandon() {
  Cuda().StreamSynchronize(stream());
  for (Departure& departure : departures_) departure.failed = true;
  while (!departures_.empty()) FinishFirst();
}

void Evictor::FinishFirst() {
  const Departure departure = std::move(departures_.front());
  departures_.pop_front();
  const Segment& segment = departure.claim.segment();
  Contents& contents = departure.claim.contents();
  if (departure.failed) {
    FOREFETCH_WARN_ONCE("could not write data back to host memory; it stays on the GPU");
    table.Ground(segment);
    contents.mapped = contents.mapped || Map(segment.range.address, contents.backing,
                                             tiers.accessors()) == CUDA_SUCCESS;
    mapper.DropCopy(departure.claim);
    return;
  }
  std::optional<Digest> digest;
  if (departure.checksum) digest = checksummer_.Result(*departure.checksum);
  if (contents.copy_digest) {
    const bool dirty = digest != contents.copy_digest;
    contents.dirty_streak = dirty ? std::min(contents.dirty_streak + 1, kAlwaysDirty) : 0;
    tiers.NoteDeparture(dirty);
  }
  contents.copy_digest = digest;
  tiers.Give(contents.backing);
  ReportMove({departure.began_ns, 0, tiers.device(), segment.place.allocation, segment.place.offset,
              segment.size(), tracer::Direction::kToHost, tracer::MoveCause::kPlan,
              !departure.written});
}

}  // namespace forefetch::pinned
