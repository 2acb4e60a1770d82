#include "shim/engines/pinned/tiers/chunk_store.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "base/counters.h"
#include "base/driver.h"
#include "shim/engines/pinned/tiers/mapping.h"

namespace forefetch::pinned {
namespace {

// Mapping costs by the handle. So a large segment takes one chunk, cut to its size, which suits the
// model's other weights of that size.
// Small segments come in more sizes, and share a few so that chunks need not be made afresh.
constexpr std::array kSharedSizes = {MiB(32), MiB(8), kGranule};
constexpr Bytes kMostIdle = MiB(256);

bool AddWithin(std::atomic<Bytes>& level, Bytes amount, Bytes limit) {
  Bytes now = level.load();
  do {
    if (amount > Minus(limit, now)) return false;
  } while (!level.compare_exchange_weak(now, now + amount));
  return true;
}

}  // namespace

std::vector<Bytes> ChunkSizesFor(Bytes bytes) {
  if (bytes > kSharedSizes.front()) return {bytes};
  std::vector<Bytes> sizes;
  for (const Bytes size : kSharedSizes) {
    sizes.insert(sizes.end(), bytes / size, size);
    bytes %= size;
  }
  return sizes;
}

CUmemAllocationProp DeviceMemory(CUdevice device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  return properties;
}

CUmemAllocationProp HostMemoryNear(CUdevice device) {
  int node = 0;
  Cuda().DeviceGetAttribute(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device);
  CUmemAllocationProp properties = DeviceMemory(device);
  properties.location = {CU_MEM_LOCATION_TYPE_HOST_NUMA, std::max(node, 0)};
  return properties;
}

ChunkStore::ChunkStore(CUdevice device, HostLedger* ledger)
    : device_(device),
      ledger_(ledger),
      properties_(ledger != nullptr ? HostMemoryNear(device) : DeviceMemory(device)) {}

std::optional<Backing> ChunkStore::Take(std::span<const Bytes> sizes) {
  const Bytes total = std::reduce(sizes.begin(), sizes.end());
  if (!AddWithin(used_, total, limit_)) return std::nullopt;
  // Every idle chunk that fits is claimed before any is destroyed to make way for a new one.
  std::vector<std::optional<Chunk>> found;
  found.reserve(sizes.size());
  for (const Bytes size : sizes) found.push_back(PopIdle(size, true));
  Backing chunks;
  Bytes missing = 0;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const std::optional<Chunk> chunk = found[i] || missing > 0 ? found[i] : Create(sizes[i]);
    if (chunk) {
      chunks.push_back(*chunk);
    } else {
      missing += sizes[i];
    }
  }
  if (missing == 0) return chunks;
  used_ -= missing;
  Give(chunks);
  return std::nullopt;
}

void ChunkStore::Give(std::span<const Chunk> chunks) {
  const absl::MutexLock lock(&mutex_);
  for (const Chunk& chunk : chunks) {
    idle_.emplace(chunk.size, chunk);
    used_ -= chunk.size;
  }
}

void ChunkStore::Trim(Bytes keep) {
  while (true) {
    const Bytes excess = Minus(held_, std::min<Bytes>(limit_, used_ + keep));
    if (excess == 0 || !DestroyIdle(excess)) return;
  }
}

void ChunkStore::TrimIdle() {
  Bytes keep = used_ / 4;
  {
    const absl::MutexLock lock(&mutex_);
    keep = std::min(std::max(keep, regretted_), kMostIdle);
  }
  const Bytes before = held_;
  Trim(keep);
  const absl::MutexLock lock(&mutex_);
  trimmed_ += Minus(before, held_);
}

void ChunkStore::ForgetDemand() {
  const absl::MutexLock lock(&mutex_);
  trimmed_ = regretted_ = 0;
}

std::optional<Chunk> ChunkStore::PopIdle(Bytes size, bool exact) {
  const absl::MutexLock lock(&mutex_);
  auto it = idle_.lower_bound(size);
  if (it == idle_.end() && !idle_.empty()) --it;
  if (it == idle_.end() || (exact && it->first != size)) return std::nullopt;
  return idle_.extract(it).mapped();
}

bool ChunkStore::DestroyIdle(Bytes wanted) {
  const std::optional<Chunk> chunk = PopIdle(wanted, false);
  if (!chunk) return false;
  Unmap(chunk->alias, {&*chunk, 1});
  Cuda().MemAddressFree(chunk->alias, chunk->size);
  Cuda().MemRelease(chunk->handle);
  Refund(chunk->size);
  return true;
}

bool ChunkStore::Charge(Bytes size) {
  if (ledger_ != nullptr) {
    if (!ledger_->Take(size)) return false;
    held_ += size;
    return true;
  }
  if (!AddWithin(held_, size, limit_)) return false;
  AddWithPeak(ProcessCounters().device_bytes, ProcessCounters().peak_device_bytes, size);
  return true;
}

void ChunkStore::Refund(Bytes size) {
  held_ -= size;
  if (ledger_ != nullptr) {
    ledger_->Return(size);
  } else {
    ProcessCounters().device_bytes -= size;
  }
}

std::optional<Chunk> ChunkStore::Create(Bytes size) {
  // Idle host memory of another size makes way too, although no limit forces it to.
  while (ledger_ != nullptr && held_ + size > used_ + kSharedSizes.front() && DestroyIdle(size)) {
  }
  while (!Charge(size)) {
    if (!DestroyIdle(size)) return std::nullopt;
  }
  {
    const absl::MutexLock lock(&mutex_);
    regretted_ += std::min(trimmed_, size);
    trimmed_ = Minus(trimmed_, size);
  }
  Chunk chunk{0, 0, size, ledger_ != nullptr};
  if (Cuda().MemCreate(&chunk.handle, size, &properties_, 0) == CUDA_SUCCESS) {
    if (Cuda().MemAddressReserve(&chunk.alias, size, 0, 0, 0) == CUDA_SUCCESS) {
      if (Map(chunk.alias, {&chunk, 1}, {&device_, 1}) == CUDA_SUCCESS) return chunk;
      Cuda().MemAddressFree(chunk.alias, size);
    }
    Cuda().MemRelease(chunk.handle);
  }
  Refund(size);
  return std::nullopt;
}

}  // namespace forefetch::pinned
