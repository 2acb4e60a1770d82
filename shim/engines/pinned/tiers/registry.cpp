#include "shim/engines/pinned/tiers/registry.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <limits>

#include "absl/cleanup/cleanup.h"
#include "base/driver.h"
#include "base/thread.h"

namespace forefetch::pinned {
namespace {

constexpr Bytes kRelayBytes = MiB(1);
constexpr Bytes kSmallPage = KiB(4);
constexpr std::size_t kMostHelpers = 3;
constexpr Bytes kBytesPerThread = MiB(8);

// Aligned, so that huge pages can back all of it. Null on failure.
char* MapPages(Bytes size, int numa_node) {
  void* mapped =
      mmap(nullptr, size + kGranule, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const auto address = reinterpret_cast<std::uintptr_t>(mapped);
  const Bytes skipped = RoundUp(address, kGranule) - address;
  char* pages = static_cast<char*>(mapped) + skipped;
  if (skipped > 0) munmap(mapped, skipped);
  munmap(pages + size, kGranule - skipped);
  madvise(pages, size, MADV_HUGEPAGE);
  madvise(pages, size, MADV_DONTFORK);
  constexpr int kNodes = std::numeric_limits<std::uint64_t>::digits;
  if (numa_node < kNodes) {
    const std::uint64_t nodes = std::uint64_t{1} << numa_node;
    syscall(SYS_mbind, pages, size, MPOL_PREFERRED, &nodes, kNodes + 1, 0);
  }
  return pages;
}

void Populate(volatile char* pages, Bytes size) {
  std::atomic<Bytes> next = 0;
  const auto touch = [&] {
    for (Bytes from = 0; (from = next.fetch_add(kGranule)) < size;) {
      for (Bytes at = from; at < from + kGranule; at += kSmallPage) pages[at] = 0;
    }
  };
  std::array<std::thread, kMostHelpers> helpers;
  const absl::Cleanup join = [&] {
    for (std::thread& helper : helpers) {
      if (helper.joinable()) helper.join();
    }
  };
  for (std::size_t i = 0; i < helpers.size() && (i + 2) * kBytesPerThread <= size; ++i)
    helpers.at(i) = StartThread("ff-touch", touch);
  touch();
}

}  // namespace

Registry::~Registry() {
  FreeRetired();
  if (relay_ != 0) Cuda().MemFree(relay_);
}

bool Registry::PrepareRelay() {
  const absl::MutexLock lock(&relaying_);
  if (!stream_) stream_.emplace(Stream::Priority::kHighest);
  if (CUdeviceptr relay = 0;
      *stream_ && relay_ == 0 && Cuda().MemAlloc(&relay, kRelayBytes) == CUDA_SUCCESS)
    relay_ = relay;
  return relay_ != 0;
}

CUresult Registry::CopyOut(const Chunk& to, const Chunk& from) {
  const absl::MutexLock lock(&relaying_);
  if (!stream_) return CUDA_ERROR_NOT_INITIALIZED;
  const RelaxedCapture relaxed;
  CUstream stream = stream_->get();
  CUresult result = CUDA_SUCCESS;
  for (Bytes at = 0; at < from.size && result == CUDA_SUCCESS; at += kRelayBytes) {
    result = Cuda().MemcpyAsync(relay_, from.alias + at, kRelayBytes, stream);
    if (result == CUDA_SUCCESS)
      result = Cuda().MemcpyAsync(to.alias + at, relay_, kRelayBytes, stream);
  }
  const CUresult ended = stream_->Drain();
  return result != CUDA_SUCCESS ? result : ended;
}

std::optional<Chunk> Registry::Create(Bytes size) {
  if (!PrepareRelay() || !ledger_->Reserve(2 * size)) return std::nullopt;
  char* pages = MapPages(size, numa_node_);
  absl::Cleanup undo = [&] {
    if (pages != nullptr) munmap(pages, size);
    ledger_->Unreserve(2 * size);
  };
  if (pages == nullptr) return std::nullopt;
  Populate(pages, size);
  if (Cuda().MemHostRegister(pages, size, 0) != CUDA_SUCCESS) return std::nullopt;
  std::move(undo).Cancel();
  HostLedger::Redeem(size);
  live_ += size;
  return Chunk{0, reinterpret_cast<CUdeviceptr>(pages), size, true, true};
}

void Registry::Retire(const Chunk& chunk, bool replaced) {
  const absl::MutexLock lock(&mutex_);
  retired_.push_back(chunk);
  retired_bytes_ += chunk.size;
  live_ -= chunk.size;
  if (replaced) {
    HostLedger::Redeem(chunk.size);
  } else {
    ledger_->Unreserve(chunk.size);
  }
}

void Registry::FreeRetired() {
  Backing chunks;
  {
    const absl::MutexLock lock(&mutex_);
    chunks.swap(retired_);
  }
  const RelaxedCapture relaxed(!chunks.empty());
  for (const Chunk& chunk : chunks) {
    void* pages = reinterpret_cast<void*>(chunk.alias);
    // Otherwise the program could be given addresses that the driver takes for these pages.
    if (Cuda().MemHostUnregister(pages) == CUDA_SUCCESS) munmap(pages, chunk.size);
    retired_bytes_ -= chunk.size;
    ledger_->Return(chunk.size);
  }
}

}  // namespace forefetch::pinned
