// What is known of each kernel.
#pragma once

#include <cuda.h>

#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "prefetch/model/identity.h"
#include "shim/cuda/kernel.h"

namespace forefetch {

// Thread-safe.
class KernelTable {
 public:
  std::shared_ptr<const Kernel> Find(CUfunction function) ABSL_LOCKS_EXCLUDED(mutex_);
  void ForgetHandles() ABSL_LOCKS_EXCLUDED(mutex_);
  // Gives a recording that has just started the names so far.
  void Announce() const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<CUfunction, std::shared_ptr<const Kernel>> by_handle_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, tracer::KernelId> ids_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace forefetch
