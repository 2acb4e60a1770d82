// The pinned engine's allocations, and the device memory that they may use.
#include "base/counters.h"
#include "base/streaming_advice.h"
#include "shim/cuda/launch_gate.h"
#include "shim/cuda/unlocked.h"
#include "shim/engines/pinned/pinned_engine.h"

namespace forefetch::pinned {
namespace {

constexpr Bytes kOwnBytes = MiB(4);  // The checksum kernel's module and sums.
constexpr Bytes kIdleBytes = MiB(256);
// Streaming needs room for a block in use, the next one, and whatever the kernels write.
constexpr Bytes kBlocksToStream = 3;

}  // namespace

void PinnedEngine::UpdateLimit() {
  ChunkStore& store = shared_.device_store;
  const Bytes others = plain_bytes_ + foreign_bytes_;
  const Bytes allowance = DeviceAllowance(shared_.setup, store.held() + others);
  store.set_limit(Minus(allowance, others + kOwnBytes));
}

bool PinnedEngine::MakeRoom(Bytes wanted) {
  const ChunkStore& store = shared_.device_store;
  if (store.used() + wanted <= store.limit()) return true;
  Gate().Set(LaunchGate::kPressure, !fixed_placement_);
  if (!MayMove() || wanted > store.limit()) return false;
  const Placer::Drain drain(placer_);
  // The plan counts on what is displaced.
  if (shared_.streaming) missed_ += kGranule;
  // Large blocks go first: that takes the fewest moves, and large tables are often read sparsely.
  return placer_.MakeRoom(drain, wanted, [](const Block&) { return true; }, true);
}

CUresult PinnedEngine::Allocate(Allocation& allocation) {
  const absl::MutexLock lock(&shared_.mutex);
  UpdateLimit();
  if (allocation.size() >
      shared_.device_store.limit() + shared_.host_store.held() + ledger_.left()) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  // The room made here is not for the fetcher.
  ++shared_.holds;
  const bool plain =
      !kPinnedTraits.granularity.Plans(allocation.size()) && AllocatePlain(allocation);
  const CUresult result = plain ? CUDA_SUCCESS : AllocateBlock(allocation);
  shared_.ReleaseHold();
  return result;
}

bool PinnedEngine::AllocatePlain(Allocation& allocation) {
  const Bytes size = RoundUp(allocation.size(), 512);
  if (!MakeRoom(size)) return false;
  ChunkStore& store = shared_.device_store;
  store.set_limit(Minus(store.limit(), size));
  store.Trim(store.limit());
  if (Cuda().MemAlloc(&allocation.address, allocation.size()) != CUDA_SUCCESS) return false;
  plain_[allocation.address] = size;
  plain_bytes_ += size;
  AddWithPeak(ProcessCounters().device_bytes, ProcessCounters().peak_device_bytes, size);
  return true;
}

CUresult PinnedEngine::SetContiguous(Bytes bytes) {
  const absl::MutexLock lock(&shared_.mutex);
  contiguous_ = bytes > 0 ? Window::Reserve(RoundUp(bytes, kGranule)) : nullptr;
  contiguous_left_ = contiguous_ ? RoundUp(bytes, kGranule) : 0;
  contiguous_next_ = contiguous_ ? contiguous_->address() : 0;
  return contiguous_ || bytes == 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

std::unique_ptr<Block> PinnedEngine::Address(const Allocation& allocation) {
  const Bytes size = RoundUp(allocation.size(), kGranule);
  if (size <= contiguous_left_) {
    contiguous_left_ -= size;
    contiguous_next_ += size;
    return std::make_unique<Block>(allocation.id, contiguous_, contiguous_next_ - size, size,
                                   shared_.now);
  }
  const std::shared_ptr<Window> window = Window::Reserve(size);
  if (!window) return nullptr;
  return std::make_unique<Block>(allocation.id, window, window->address(), size, shared_.now);
}

CUresult PinnedEngine::AllocateBlock(Allocation& allocation) {
  const ChunkStore& store = shared_.device_store;
  std::unique_ptr<Block> block = Address(allocation);
  if (!block) return CUDA_ERROR_OUT_OF_MEMORY;
  const Bytes size = block->size;
  block->oversized = size > store.limit() / kBlocksToStream;
  // A small allocation is a block only because the card is full. Launches do not report it.
  const bool small = !kPinnedTraits.granularity.Plans(allocation.size());
  if (small || block->oversized) shared_.KeepMapped(*block);

  // While nothing can be moved to make way for them, small allocations need room set aside.
  const Bytes reserve = MayMove() ? 0 : std::min(store.limit() / 32, kIdleBytes);
  Bytes on_device = size;
  if (!MakeRoom(size + reserve)) on_device = block->oversized ? Minus(store.room(), reserve) : 0;
  CUresult result = Back(*block, on_device);
  // The card may have less than it said, or the host less than the block needs.
  if (result != CUDA_SUCCESS && on_device > 0) result = Back(*block, 0);
  if (result != CUDA_SUCCESS && on_device < store.room()) {
    block->oversized = true;
    shared_.KeepMapped(*block);
    result = Back(*block, store.room());
  }
  if (result != CUDA_SUCCESS) {
    shared_.host_store.Trim(0);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }

  const UnitId unit = allocation.identity.Piece(0);
  if (const auto it = planned_.find(unit); it != planned_.end())
    block->placement = it->second.placement;
  allocation.address = block->address;
  block_bytes_ += size;
  shared_.SetState(*block, block->backing.back().on_host ? State::kFar : State::kResident);
  if (block->state == State::kFar) Gate().Set(LaunchGate::kPressure, !fixed_placement_);
  if (block->oversized) any_oversized_ = true;
  if (any_oversized_ && block_bytes_ > store.limit()) NoteOversizedDoNotStream();
  shared_.blocks[unit] = std::move(block);
  return CUDA_SUCCESS;
}

CUresult PinnedEngine::Back(Block& block, Bytes on_device) {
  const std::vector<Bytes> sizes = ChunkSizesFor(block.size, block.oversized);
  std::size_t near_count = 0;
  for (; near_count < sizes.size() && sizes[near_count] <= on_device; ++near_count) {
    on_device -= sizes[near_count];
  }
  std::optional<Backing> near = shared_.device_store.Take(std::span(sizes).first(near_count));
  if (!near) return CUDA_ERROR_OUT_OF_MEMORY;
  const std::optional<Backing> far = shared_.TakeHost(std::span(sizes).subspan(near_count));
  CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
  if (far) {
    block.backing = *near;
    block.backing.insert(block.backing.end(), far->begin(), far->end());
    result = Map(block.address, block.backing, shared_.accessors);
    if (result == CUDA_SUCCESS) return result;
    shared_.host_store.Give(*far);
  }
  shared_.device_store.Give(*near);
  return result;
}

void PinnedEngine::Destroy(Block& block) {
  const bool mapped = block.state == State::kResident || block.state == State::kFar;
  shared_.CancelEviction(block);
  shared_.CancelFetch(block);
  shared_.SetState(block, State::kMoving);
  if (mapped) Unmap(block.address, block.backing);
  for (const Chunk& chunk : block.backing) {
    (chunk.on_host ? shared_.host_store : shared_.device_store).Give({&chunk, 1});
  }
  shared_.DropCopy(block);
  block_bytes_ -= block.size;
}

void PinnedEngine::Free(const Allocation& allocation) {
  const absl::MutexLock lock(&shared_.mutex);
  if (const auto plain = plain_.extract(allocation.address)) {
    plain_bytes_ -= plain.mapped();
    ProcessCounters().device_bytes -= plain.mapped();
    const Unlocked unlocked(shared_.mutex);
    Cuda().MemFree(allocation.address);
    return;
  }
  const UnitId unit = allocation.identity.Piece(0);
  Block* block = shared_.Find(unit);
  // Another thread's launch may name it by a stale pointer.
  while (block->state == State::kMoving || block->in_use()) {
    shared_.moved.WaitWithTimeout(&shared_.mutex, absl::Milliseconds(1));
  }
  Destroy(*block);
  shared_.blocks.erase(unit);
  shared_.requested.SignalAll();
  shared_.moved.SignalAll();
  const Unlocked unlocked(shared_.mutex);
  shared_.device_store.Trim(kIdleBytes);
  shared_.host_store.Trim(kIdleBytes);
}

bool PinnedEngine::GiveUpRoom(Bytes bytes) {
  const absl::MutexLock lock(&shared_.mutex);
  ChunkStore& store = shared_.device_store;
  const Bytes held = store.held();
  store.set_limit(std::min(store.limit(), Minus(held, bytes)));
  MakeRoom(0);
  store.Trim(0);
  return store.held() < held;
}

void PinnedEngine::CountForeign(std::int64_t bytes) {
  const absl::MutexLock lock(&shared_.mutex);
  foreign_bytes_ += bytes;
  UpdateLimit();
  MakeRoom(0);
  shared_.device_store.Trim(kIdleBytes);
}

Bytes PinnedEngine::Available() const {
  const absl::MutexLock lock(&shared_.mutex);
  return Minus(shared_.device_store.limit() + shared_.host_store.held() + ledger_.left(),
               block_bytes_);
}

Bytes PinnedEngine::Capacity() const {
  const absl::MutexLock lock(&shared_.mutex);
  Bytes fixed = 0;
  for (const auto& [unit, block] : shared_.blocks)
    fixed += block->streamable() ? 0 : block->on_device;
  return Minus(shared_.device_store.limit(), fixed);
}

bool PinnedEngine::Oversubscribed() const {
  const absl::MutexLock lock(&shared_.mutex);
  return !streaming_forbidden_ && block_bytes_ > shared_.device_store.limit();
}

}  // namespace forefetch::pinned
