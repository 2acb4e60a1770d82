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
  return table.arriving() > 0 ||
         (next != nullptr && next->size() + table.earmarked() <= tiers.card.room());
}

bool Evictor::FindHostMemory(Bytes size) {
  // The copy of what changes on every visit will have to be written again anyway.
  return tiers.host.Lacking(size) == 0 || table.Any([&](const Segment& segment) {
    table.mutex.AssertHeld();
    if (segment.state != State::kResident || segment.evicting || segment.contents.copy.empty() ||
        segment.contents.dirty_streak == 0 || segment.contents.copied_early) {
      return false;
    }
    mapper.DropSpareCopy(segment);
    return tiers.host.Lacking(size) == 0;
  });
}

const Segment* Evictor::NextToLeave() {
  bool awaits_pinning = false;
  for (const Segment* segment : table.evictions()) {
    if (segment->state == State::kMoving || segment->copying) continue;
    if (segment->dead() || segment->on_host() || !segment->contents.copy.empty()) return segment;
    if (awaits_pinning) continue;
    if (FindHostMemory(segment->size())) return segment;
    // Pinning is slow, and fetches of segments that come to stay give back host memory.
    if (!FetcherHasWork() && !pinner_.Provide(segment->size())) return segment;
    awaits_pinning = true;
  }
  return nullptr;
}

Mover::Outcome Evictor::Begin() {
  const Segment* segment = departures_.size() < kMostInFlight ? NextToLeave() : nullptr;
  const auto writes = [](const Departure& departure) { return departure.written.has_value(); };
  const auto needs_host = [](const Segment* leaving) {
    return leaving->state == State::kResident && leaving->contents.copy.empty();
  };
  if (!copier_.busy() && table.NextCopy() != nullptr && std::ranges::none_of(departures_, writes) &&
      std::ranges::none_of(table.evictions(), needs_host)) {
    copier_.Begin();
    if (copier_.busy()) return Outcome::kProgressed;
  }
  if (segment == nullptr) return Outcome::kIdle;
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
  if (!search_.Clears(table, claim)) return;
  Contents& contents = claim.contents();
  if (contents.state() == State::kFar) {
    mapper.UnmapFar(claim);
    return;
  }
  if (contents.copy.empty())
    contents.copy = mapper.Take(Tier::kHost, segment.size(), Purpose::kCopy).value_or(Backing());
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
      if (!departure.checksum || !contents.copy_digest ||
          (contents.dirty_streak >= kAlwaysDirty && !contents.copied_early)) {
        WriteBack(departure);
      }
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
  if (copier_.Finish()) return Outcome::kProgressed;
  if (departures_.empty()) return copier_.busy() ? Outcome::kAwaitsGpu : Outcome::kIdle;
  // In order, since checksum slots are reused in turn.
  {
    const Unlocked unlocked(table.mutex);
    if (!Poll(departures_.front())) return Outcome::kAwaitsGpu;
  }
  FinishFirst();
  return Outcome::kProgressed;
}

void Evictor::Abandon() {
  copier_.Finish(true);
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
    if (std::exchange(contents.copied_early, false)) {
      contents.wasted_copies = dirty ? contents.wasted_copies + 1 : 0;
    } else if (!dirty) {
      contents.dirty_streak = 0;
    }
    if (dirty) contents.dirty_streak = std::min(contents.dirty_streak + 1, kAlwaysDirty);
    tiers.NoteDeparture(dirty);
  }
  contents.copy_digest = digest;
  tiers.Give(contents.backing);
  ReportMove({departure.began_ns, 0, tiers.device(), segment.place.allocation, segment.place.offset,
              segment.size(), tracer::Direction::kToHost, tracer::MoveCause::kPlan,
              !departure.written});
}

}  // namespace forefetch::pinned
