// Physical memory, on the device or pinned on the host, in reusable chunks.
#pragma once

#include <cuda.h>

#include <atomic>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "shim/engines/budget.h"

namespace forefetch::pinned {

inline constexpr Bytes kGranule = MiB(2);

struct Chunk {
  CUmemGenericAllocationHandle handle;
  CUdeviceptr alias;  // Always mapped, and known only to the engine, which copies through it.
  Bytes size;
  bool on_host;
};
using Backing = std::vector<Chunk>;

// The sizes of the chunks that back a segment: the same on device and host.
std::vector<Bytes> ChunkSizesFor(Bytes bytes);

CUmemAllocationProp DeviceMemory(CUdevice device);
// Pinned memory on the NUMA node nearest the device.
CUmemAllocationProp HostMemoryNear(CUdevice device);

// Thread-safe. Keeps returned chunks for reuse, since creating them is slow.
class ChunkStore {
 public:
  // Holds device memory, or with a ledger host memory.
  ChunkStore(CUdevice device, HostLedger* ledger);
  ChunkStore(const ChunkStore&) = delete;
  ChunkStore& operator=(const ChunkStore&) = delete;
  ~ChunkStore() { Trim(0); }

  // Nothing if the limit, the ledger or the driver refuses.
  std::optional<Backing> Take(std::span<const Bytes> sizes) ABSL_LOCKS_EXCLUDED(mutex_);
  void Give(std::span<const Chunk> chunks) ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns idle chunks to the driver until no more than `keep` bytes are idle or over the limit.
  void Trim(Bytes keep) ABSL_LOCKS_EXCLUDED(mutex_);
  // The same, but it keeps about as much as the program has been seen to ask for again.
  void TrimIdle() ABSL_LOCKS_EXCLUDED(mutex_);
  // The program has freed a model, so what it asked for before says nothing of what comes.
  void ForgetDemand() ABSL_LOCKS_EXCLUDED(mutex_);

  void set_limit(Bytes limit) { limit_ = limit; }
  Bytes limit() const { return limit_; }
  Bytes used() const { return used_; }
  Bytes held() const { return held_; }  // Used or idle.
  Bytes room() const { return Minus(limit_, used_); }

 private:
  // Of that size, or unless `exact` the nearest: larger if there is one.
  std::optional<Chunk> PopIdle(Bytes size, bool exact) ABSL_LOCKS_EXCLUDED(mutex_);
  // Destroys an idle chunk, of about `wanted` bytes if there is one.
  bool DestroyIdle(Bytes wanted) ABSL_LOCKS_EXCLUDED(mutex_);
  bool Charge(Bytes size);
  void Refund(Bytes size);
  std::optional<Chunk> Create(Bytes size);

  const CUdevice device_;
  HostLedger* const ledger_;
  const CUmemAllocationProp properties_;
  std::atomic<Bytes> limit_ = std::numeric_limits<Bytes>::max();
  std::atomic<Bytes> used_ = 0;
  std::atomic<Bytes> held_ = 0;

  absl::Mutex mutex_;
  std::multimap<Bytes, Chunk> idle_ ABSL_GUARDED_BY(mutex_);
  Bytes trimmed_ ABSL_GUARDED_BY(mutex_) = 0;  // And not yet created again.
  Bytes regretted_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace forefetch::pinned
