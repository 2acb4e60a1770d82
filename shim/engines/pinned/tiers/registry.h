// Host memory that is quick to pin: pages of our own, registered with the driver.
#pragma once

#include <atomic>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "shim/cuda/cuda_handles.h"
#include "shim/engines/budget.h"
#include "shim/engines/pinned/tiers/chunk.h"

namespace forefetch::pinned {

// The driver clears new host memory on one core, under the lock that mapping needs. These pages are
// cleared on several cores before it hears of them.
//
// They cannot be mapped at a segment's address, so each chunk also reserves the budget for one that
// can. Unregistering waits for the GPU, so a chunk is first retired, and freed during a drain.
//
// Thread-safe.
class Registry {
 public:
  Registry(HostLedger* ledger, int numa_node) : ledger_(ledger), numa_node_(numa_node) {}
  Registry(const Registry&) = delete;
  Registry& operator=(const Registry&) = delete;
  ~Registry();

  std::optional<Chunk> Create(Bytes size) ABSL_LOCKS_EXCLUDED(relaying_);
  // Copies to other host memory of the same size, by way of the card. It waits for no kernel.
  CUresult CopyOut(const Chunk& to, const Chunk& from) ABSL_LOCKS_EXCLUDED(relaying_);
  // If `replaced`, its reservation pays for the chunk that has taken its place.
  void Retire(const Chunk& chunk, bool replaced) ABSL_LOCKS_EXCLUDED(mutex_);
  void FreeRetired() ABSL_LOCKS_EXCLUDED(mutex_);

  Bytes retired() const { return retired_bytes_; }
  // The budget that is taken beyond the chunks that can be used.
  Bytes overhead() const { return live_ + retired_bytes_; }

 private:
  bool PrepareRelay() ABSL_LOCKS_EXCLUDED(relaying_);

  HostLedger* const ledger_;
  const int numa_node_;
  std::atomic<Bytes> live_ = 0;
  std::atomic<Bytes> retired_bytes_ = 0;
  absl::Mutex mutex_;
  Backing retired_ ABSL_GUARDED_BY(mutex_);
  absl::Mutex relaying_;
  std::optional<Stream> stream_ ABSL_GUARDED_BY(relaying_);
  CUdeviceptr relay_ ABSL_GUARDED_BY(relaying_) = 0;
};

}  // namespace forefetch::pinned
