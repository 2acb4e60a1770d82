// What is known of JAX's allocator, which hands out arrays from pools and reports none of them.
//
// The arguments of each computation are known by address and size. Any
// other pointer is into an allocation that lies between those, and that is no larger than the
// allocator's statistics allow.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/synchronization/mutex.h"
#include "shim/memory/arrays.h"
#include "shim/memory/extent_guide.h"
#include "shim/memory/region_map.h"

namespace forefetch {

class Process;

// Thread-safe, and never destroyed. It follows one client, with one device.
class Jax {
 public:
  struct Statistics {
    Bytes in_use;
    Bytes largest;  // Of its allocations, since the program last cleared the statistics.
    Bytes in_pools;
    Bytes largest_free;
  };
  // It takes the allocator's lock, so it is never called from within an allocation.
  using ReadStatistics = std::function<std::optional<Statistics>()>;

  static Jax& Get();

  // A client is about to be made by the library that holds `code`. False if it cannot be followed.
  bool Expect(const void* code) ABSL_LOCKS_EXCLUDED(mutex_);
  // Either follows, the second also once the client is about to go.
  void Attach(ReadStatistics read) ABSL_LOCKS_EXCLUDED(mutex_);
  void Detach() ABSL_LOCKS_EXCLUDED(mutex_);

  // Whether that library has made the call that is being handled.
  bool IsCaller() const;
  // The same, for an allocation that may be a pool, and for the query by which it sizes its pools.
  bool WantsPool(Bytes size) const { return size > Granularity::kPage && IsCaller(); }
  bool IsSizingPools() const { return sizing_ && IsCaller(); }
  CUresult AllocatePool(Device& device, Bytes size, CUdeviceptr& address)
      ABSL_LOCKS_EXCLUDED(mutex_);

  bool Knows(Arrays::Handle array) const ABSL_LOCKS_EXCLUDED(mutex_);
  void AddArray(Arrays::Handle array, Range range) ABSL_LOCKS_EXCLUDED(mutex_);
  // Before its memory can be handed out again.
  void RemoveArray(Arrays::Handle array) ABSL_LOCKS_EXCLUDED(mutex_);
  // Before the program clears the statistics.
  void RememberLargest() ABSL_LOCKS_EXCLUDED(mutex_) { Read(); }
  // Whether so many bytes of arrays that are not known would be in the way of streaming.
  bool WouldHinder(Bytes unknown) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  class Pool;

  std::optional<Statistics> Read() ABSL_LOCKS_EXCLUDED(mutex_);
  // Settles which of the newest regions are the allocator's.
  void Recognise(Bytes in_pools) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Nothing if the region is no pool after all.
  std::optional<Range> Follow(const Pool& pool, CUdeviceptr address) ABSL_LOCKS_EXCLUDED(mutex_);

  std::atomic<const void*> library_ = nullptr;
  std::atomic<bool> sizing_ = false;
  std::atomic<Bytes> budget_ = 0;

  absl::Mutex reading_;  // Held while the client is asked.
  ReadStatistics read_ ABSL_GUARDED_BY(reading_);

  mutable absl::Mutex mutex_;
  Arrays arrays_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<Arrays::Handle> elsewhere_ ABSL_GUARDED_BY(mutex_);
  Bytes largest_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::weak_ptr<Pool>> newest_ ABSL_GUARDED_BY(mutex_);
  Bytes recognised_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace forefetch
