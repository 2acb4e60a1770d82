// Lets go of a held mutex for a scope: engines never wait for the GPU with their lock held.
#pragma once

#include "absl/synchronization/mutex.h"

// Abseil has only the generic form, after which clang does not see the destructor lock again.
#if ABSL_HAVE_ATTRIBUTE(release_capability)
#define FOREFETCH_RELEASES(mutex) __attribute__((release_capability(mutex)))
#else
#define FOREFETCH_RELEASES(mutex)
#endif

namespace forefetch {

class ABSL_SCOPED_LOCKABLE Unlocked {
 public:
  explicit Unlocked(absl::Mutex& mutex) FOREFETCH_RELEASES(mutex) : mutex_(mutex) {
    mutex_.Unlock();
  }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() ABSL_UNLOCK_FUNCTION() { mutex_.Lock(); }

 private:
  absl::Mutex& mutex_;
};

// For callers that assert the lock, which clang would take an Unlocked's end to leave held.
auto WhileUnlocked(absl::Mutex& mutex, auto work) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  const Unlocked unlocked(mutex);
  return work();
}

}  // namespace forefetch
