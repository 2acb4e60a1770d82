// The lock that all of the tracer takes, so that exit handlers can tell when not to wait for one.
#pragma once

#include <atomic>

#include "absl/synchronization/mutex.h"

namespace forefetch::tracer {

// As absl::MutexLock.
class ABSL_SCOPED_LOCKABLE Lock {
 public:
  explicit Lock(absl::Mutex* mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : lock_(mutex) {}
  ~Lock() ABSL_UNLOCK_FUNCTION() {}  // NOLINT(*-use-equals-default): it carries an annotation.

  // Whether this thread holds or awaits any. A signal handler may ask.
  static bool AnyOnThisThread() { return depth_.load(std::memory_order_relaxed) > 0; }

 private:
  struct Counted {
    Counted() { Add(1); }
    ~Counted() { Add(-1); }
    static void Add(int change) {
      depth_.store(depth_.load(std::memory_order_relaxed) + change, std::memory_order_relaxed);
    }
  };

  static inline constinit thread_local std::atomic<int> depth_{0};

  Counted counted_;  // Outlasts lock_ at both ends.
  absl::MutexLock lock_;
};

}  // namespace forefetch::tracer
