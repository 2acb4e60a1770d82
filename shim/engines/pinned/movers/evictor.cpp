#include "shim/engines/pinned/movers/evictor.h"

#include <algorithm>

#include "base/log.h"
#include "shim/cuda/unlocked.h"
#include "shim/engines/moves.h"

namespace forefetch::pinned {
namespace {

constexpr std::size_t kMostInFlight = 6;
static_assert(kMostInFlight <= Checksummer::kSlots);
constexpr int kAlwaysDirty = 4;
constexpr double kDirtyShareMemory = 0.02;

}  // namespace

Mover::Outcome Evictor::Begin() {
  Residency& shared = residency();
  if (shared.fenced.empty() || departures_.size() >= kMostInFlight) return Outcome::kIdle;
  Block& block = *shared.fenced.front();
  // Pinning is slow, and fetches of blocks that come to stay give back host memory.
  const Bytes idle_host = Minus(shared.host_store.held(), shared.host_store.used());
  if (block.copy.empty() && idle_host < block.size && shared.FetchCanProgress())
    return Outcome::kIdle;
  Event::Progress progress = Event::Progress::kDone;
  for (const Event& fence : block.fences.value_or(std::vector<Event>())) {
    if (progress == Event::Progress::kDone) progress = fence.Query();
  }
  if (progress == Event::Progress::kPending) return Outcome::kAwaitsGpu;

  shared.CancelEviction(block);
  if (progress == Event::Progress::kDone && Depart(block)) return Outcome::kProgressed;
  // Asking again would fail again, so the block is left to drains from now on.
  FOREFETCH_WARN_ONCE("could not stream a block off the GPU, so it stays mapped%s",
                      block.copy.empty() && progress == Event::Progress::kDone
                          ? "; streaming needs host memory beyond the overflow: see --host-budget"
                          : "");
  shared.KeepMapped(block);
  shared.SetState(block, State::kResident);
  return Outcome::kProgressed;
}

bool Evictor::Depart(Block& block) {
  Residency& shared = residency();
  shared.SetState(block, State::kMoving);
  ++shared.in_flight;
  shared.leaving += block.size;
  if (block.copy.empty()) block.copy = shared.TakeHost(SizesOf(block.backing)).value_or(Backing());
  bool unmapped = false;
  {
    const Unlocked unlocked(shared.mutex);
    unmapped = !block.copy.empty() && Unmap(block.address, block.backing) == CUDA_SUCCESS;
    if (unmapped) {
      Departure& departure = departures_.emplace_back(
          Departure{&block, tracer::Now(), checksummer_.Start(block.backing)});
      // Data that changes every time has probably changed again, so its copy need not wait.
      if (!departure.checksum || !block.copy_digest || block.dirty_streak >= kAlwaysDirty)
        WriteBack(departure);
    }
  }
  if (unmapped) {
    block.mentions.Clear();
  } else {
    --shared.in_flight;
    shared.leaving -= block.size;
  }
  return unmapped;
}

void Evictor::WriteBack(Departure& departure) const {
  const Block& block = *departure.block;
  departure.failed = CopyChunks(block.copy, block.backing, stream()) != CUDA_SUCCESS;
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
        checksummer_.Result(*departure.checksum) == departure.block->copy_digest) {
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
  bool over = false;
  {
    const Unlocked unlocked(residency().mutex);
    over = Poll(departures_.front());
  }
  if (!over) return Outcome::kAwaitsGpu;
  Finish(departures_.front());
  departures_.pop_front();
  return Outcome::kProgressed;
}

void Evictor::Finish(const Departure& departure) {
  Residency& shared = residency();
  Block& block = *departure.block;
  --shared.in_flight;
  shared.leaving -= block.size;
  if (departure.failed) {
    FOREFETCH_WARN_ONCE("could not write a block back to host memory; it stays on the GPU");
    shared.KeepMapped(block);
    shared.DropCopy(block);
    const bool mapped = Map(block.address, block.backing, shared.accessors) == CUDA_SUCCESS;
    shared.SetState(block, mapped ? State::kResident : State::kLost);
    return;
  }
  std::optional<Digest> digest;
  if (departure.checksum) digest = checksummer_.Result(*departure.checksum);
  if (block.copy_digest) {
    const bool dirty = digest != block.copy_digest;
    block.dirty_streak = dirty ? std::min(block.dirty_streak + 1, kAlwaysDirty) : 0;
    double& share = shared.costs.dirty_share;
    share += kDirtyShareMemory * ((dirty ? 1 : 0) - share);
  }
  block.copy_digest = digest;
  ReportMove({departure.began_ns, 0, shared.setup.device, block.id, 0, block.size,
              tracer::Direction::kToHost, tracer::MoveCause::kPlan, !departure.written});
  shared.device_store.Give(std::exchange(block.backing, {}));
  shared.SetState(block, State::kAway);
}

}  // namespace forefetch::pinned
