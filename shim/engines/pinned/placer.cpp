#include "shim/engines/pinned/placer.h"

#include <algorithm>

#include "base/log.h"
#include "shim/cuda/launch_gate.h"
#include "shim/cuda/unlocked.h"
#include "shim/engines/moves.h"

namespace forefetch::pinned {

Placer::Drain::Drain(Placer& placer) : residency_(placer.residency_) {
  ++residency_.holds;
  if (residency_.capturing || placer.Overdue()) return;
  {
    const Unlocked unlocked(residency_.mutex);
    closed_ = Gate().Close(kPatience);
  }
  // A capture begins inside the gate, so none can start from here on.
  if (!closed_ || residency_.capturing) return;
  Event fence;
  {
    const Unlocked unlocked(residency_.mutex);
    fence = Event::RecordAll(residency_.setup.context);
  }
  if (!placer.Await(fence) || !placer.AwaitNeighbours()) return;
  while (residency_.in_flight > 0) residency_.moved.Wait(&residency_.mutex);
  ++ProcessCounters().drains;
  drained_ = true;
}

Placer::Drain::~Drain() {
  if (closed_) Gate().Open();
  residency_.ReleaseHold();
}

bool Placer::Await(const Event& work) {
  if (Overdue()) return false;
  Event::Progress progress{};
  {
    const Unlocked unlocked(residency_.mutex);
    progress = work.Await(kPatience);
  }
  if (progress == Event::Progress::kPending) {
    FOREFETCH_WARN_ONCE("the GPU did not go idle in time; data stays where it is for now");
    overdue_ = work;
  }
  return progress == Event::Progress::kDone;
}

bool Placer::AwaitNeighbours() {
  if (neighbours_awaited_) return true;
  {
    const Unlocked unlocked(residency_.mutex);
    for (CUcontext neighbour : residency_.setup.neighbours()) {
      const ScopedContext context(neighbour);
      if (Event::RecordAll(neighbour).Await(kPatience) == Event::Progress::kPending) return false;
    }
  }
  neighbours_awaited_ = true;
  return true;
}

CUresult Placer::Exchange(CUdeviceptr address, std::span<const Chunk> from,
                          std::span<const Chunk> to, bool& lost) {
  if (!stream_ || !*stream_) stream_.emplace();
  if (!*stream_) return CUDA_ERROR_OUT_OF_MEMORY;
  CUstream stream = stream_->get();
  const std::vector<CUdevice> devices = residency_.accessors;
  Event start;
  Event end;
  CUresult result = CUDA_SUCCESS;
  {
    const Unlocked unlocked(residency_.mutex);
    result = Unmap(address, from);
    if (result != CUDA_SUCCESS) return result;
    start = Event::Record(stream, Event::Timing::kOn);
    result = CopyChunks(to, from, stream);
    end = Event::Record(stream, Event::Timing::kOn);
    // Nothing of the program's runs, so the slow mapping of host memory may overlap the copy.
    const CUresult mapped = Map(address, to, devices);
    const CUresult copied = Cuda().StreamSynchronize(stream);
    if (result == CUDA_SUCCESS) result = copied != CUDA_SUCCESS ? copied : mapped;
    if (result != CUDA_SUCCESS) {
      if (copied != CUDA_SUCCESS) end.Synchronize();
      if (mapped == CUDA_SUCCESS) Unmap(address, to);
      lost = Map(address, from, devices) != CUDA_SUCCESS;
      return result;
    }
  }
  residency_.NoteTransfer(SizeOf(to), start, end);
  return result;
}

bool Placer::Shift(const Drain& drain, Block& block, Bytes on_device) {
  if (!drain || (block.state != State::kResident && block.state != State::kFar)) return false;
  const auto first_on_host = std::ranges::find(block.backing, true, &Chunk::on_host);
  auto boundary = block.backing.begin();
  Bytes kept = 0;
  for (; boundary != block.backing.end() && kept + boundary->size <= on_device; ++boundary) {
    kept += boundary->size;
  }
  if (boundary == first_on_host) return true;
  const bool inward = boundary > first_on_host;
  const std::span<Chunk> old(std::min(boundary, first_on_host), std::max(boundary, first_on_host));
  const Bytes offset = std::min(kept, block.on_device);
  const std::vector<Bytes> sizes = SizesOf(old);

  residency_.CancelEviction(block);
  residency_.DropCopy(block);
  residency_.SetState(block, State::kMoving);
  const std::uint64_t began_ns = tracer::Now();
  const std::optional<Backing> fresh =
      inward ? residency_.device_store.Take(sizes) : residency_.TakeHost(sizes);
  bool lost = false;
  const bool moved = fresh && Exchange(block.address + offset, old, *fresh, lost) == CUDA_SUCCESS;
  if (moved) {
    ReportMove({began_ns, 0, residency_.setup.device, block.id, offset, SizeOf(old),
                inward ? tracer::Direction::kToGpu : tracer::Direction::kToHost,
                tracer::MoveCause::kPlacement});
    (inward ? residency_.host_store : residency_.device_store).Give(old);
    std::ranges::copy(*fresh, old.begin());
    block.debt_ns = 0;
  } else if (fresh) {
    (inward ? residency_.device_store : residency_.host_store).Give(*fresh);
  }
  const State mapped = block.backing.back().on_host ? State::kFar : State::kResident;
  residency_.SetState(block, lost ? State::kLost : mapped);
  return moved;
}

bool Placer::MakeRoom(const Drain& drain, Bytes wanted,
                      absl::FunctionRef<bool(const Block&)> eligible, bool prefer_large) {
  const ChunkStore& store = residency_.device_store;
  while (const Bytes lacking = Minus(store.used() + wanted, store.limit())) {
    Block* victim = residency_.Victim(eligible, prefer_large);
    if (victim == nullptr ||
        !Shift(drain, *victim, victim->oversized ? Minus(victim->on_device, lacking) : 0)) {
      return false;
    }
  }
  return true;
}

}  // namespace forefetch::pinned
