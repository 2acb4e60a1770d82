// What is known of each kernel.
#pragma once

#include <cuda.h>

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "prefetch/model/identity.h"
#include "tracer/events/events.h"

namespace forefetch {

struct Kernel {
  struct Parameter {
    std::size_t offset;
    std::size_t size;
  };

  tracer::KernelId id = tracer::kNoKernel;
  KernelKey key{};
  std::string name;
  bool layout_known = false;
  bool walks_backwards = false;  // It may be given only the end of what it reads.
  std::vector<Parameter> parameters;
  // For each 8-byte word of the arguments: whether it has been caught holding half a pointer.
  mutable std::vector<std::atomic<bool>> suspect;
};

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
