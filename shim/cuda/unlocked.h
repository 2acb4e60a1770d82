// Lets go of a held mutex for a scope: engines never wait for the GPU with their lock held.
#pragma once

#include "absl/synchronization/mutex.h"

namespace forefetch {

class ABSL_SCOPED_LOCKABLE Unlocked {
 public:
  explicit Unlocked(absl::Mutex& mutex) ABSL_UNLOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex_.Unlock();
  }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() ABSL_UNLOCK_FUNCTION() { mutex_.Lock(); }

 private:
  absl::Mutex& mutex_;
};

}  // namespace forefetch
