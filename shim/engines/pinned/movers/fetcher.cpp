#include "shim/engines/pinned/movers/fetcher.h"

#include "base/log.h"
#include "shim/cuda/unlocked.h"
#include "shim/engines/moves.h"

namespace forefetch::pinned {
namespace {

// Enough to keep the copy engine busy while a block is mapped. A miss waits behind all of them.
constexpr std::size_t kMostInFlight = 4;
constexpr Bytes kIdleHostBytes = MiB(512);

}  // namespace

Block* Fetcher::NextInLine() const {
  Residency& shared = residency();
  while (!shared.fetches.empty()) {
    Block& block = *shared.fetches.begin()->second;
    // A later block must not take the room of one that has first to finish leaving.
    if (block.evicting || block.state == State::kMoving) return nullptr;
    if (block.state == State::kAway) return &block;
    shared.CancelFetch(block);
  }
  return nullptr;
}

Mover::Outcome Fetcher::Begin() {
  Residency& shared = residency();
  Block* block = transfers_.size() < kMostInFlight ? NextInLine() : nullptr;
  if (block == nullptr || shared.device_store.room() < block->size) return Outcome::kIdle;

  shared.CancelFetch(*block);
  shared.SetState(*block, State::kMoving);
  ++shared.in_flight;
  ++shared.arriving;
  const bool miss = std::exchange(block->fetch_is_miss, false);
  Transfer transfer{block, miss ? tracer::MoveCause::kMiss : tracer::MoveCause::kPlan,
                    tracer::Now()};
  bool started = false;
  {
    const Unlocked unlocked(shared.mutex);
    if (std::optional<Backing> chunks = shared.device_store.Take(SizesOf(block->copy))) {
      block->backing = std::move(*chunks);
      transfer.start = Event::Record(stream(), Event::Timing::kOn);
      started = CopyChunks(block->backing, block->copy, stream()) == CUDA_SUCCESS;
      transfer.end = Event::Record(stream(), Event::Timing::kOn);
    }
  }
  if (started) {
    transfers_.push_back(std::move(transfer));
  } else {
    Abandon(*block);
  }
  return Outcome::kProgressed;
}

Mover::Outcome Fetcher::Advance() {
  if (transfers_.empty()) return Outcome::kIdle;
  Residency& shared = residency();
  const std::vector<CUdevice> devices = shared.accessors;
  Block& block = *transfers_.front().block;
  bool mapped = false;
  {
    const Unlocked unlocked(shared.mutex);
    const Event::Progress progress = transfers_.front().end.Query();
    if (progress == Event::Progress::kPending) return Outcome::kAwaitsGpu;
    mapped = progress == Event::Progress::kDone &&
             Map(block.address, block.backing, devices) == CUDA_SUCCESS;
  }
  const Transfer transfer = std::move(transfers_.front());
  transfers_.pop_front();
  if (!mapped) {
    Abandon(block);
    return Outcome::kProgressed;
  }
  ReportMove({transfer.began_ns, 0, shared.setup.device, block.id, 0, block.size,
              tracer::Direction::kToGpu, transfer.cause});
  shared.NoteTransfer(block.size, transfer.start, transfer.end);
  const bool stays = block.placement == Placement::kResident;
  if (stays) shared.DropCopy(block);
  --shared.in_flight;
  --shared.arriving;
  shared.SetState(block, State::kResident);
  if (stays) {
    const Unlocked unlocked(shared.mutex);
    shared.host_store.Trim(kIdleHostBytes);
  }
  return Outcome::kProgressed;
}

void Fetcher::Abandon(Block& block) {
  FOREFETCH_WARN_ONCE("could not bring a block to the GPU; it will be read from host memory");
  Residency& shared = residency();
  {
    const Unlocked unlocked(shared.mutex);
    Cuda().StreamSynchronize(stream());
    shared.device_store.Give(std::exchange(block.backing, {}));
  }
  // Otherwise a launch would ask for it for ever, instead of getting the driver's error.
  if (shared.MapFar(block) != CUDA_SUCCESS) shared.KeepMapped(block);
  --shared.in_flight;
  --shared.arriving;
}

}  // namespace forefetch::pinned
