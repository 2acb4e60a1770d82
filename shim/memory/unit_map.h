// Between the names that policies use and the addresses that engines do.
#pragma once

#include <optional>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "shim/memory/region.h"

namespace forefetch {

// Thread-safe. Should two units share an id, one of them misses its moves, and no more.
class UnitMap {
 public:
  struct Unit {
    UnitId id;
    Span span;
    Bytes offset;  // In its region.
  };

  // Both return the region's units.
  std::vector<Unit> Add(const Region& region, const Granularity& granularity)
      ABSL_LOCKS_EXCLUDED(mutex_);
  std::vector<Unit> Remove(const Region& region) ABSL_LOCKS_EXCLUDED(mutex_);

  std::optional<Unit> Find(UnitId id) const ABSL_LOCKS_EXCLUDED(mutex_);
  std::optional<Unit> At(CUdeviceptr address) const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<UnitId, Unit> by_id_ ABSL_GUARDED_BY(mutex_);
  absl::btree_map<CUdeviceptr, Unit> by_end_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace forefetch
