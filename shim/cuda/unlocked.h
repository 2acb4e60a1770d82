// Lets go of a held mutex for a scope: engines never wait for the GPU with their lock held.
#pragma once

#include "absl/synchronization/mutex.h"

namespace forefetch {

class Unlocked {
 public:
  explicit Unlocked(absl::Mutex& mutex) : mutex_(mutex) { mutex_.Unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { mutex_.Lock(); }

 private:
  absl::Mutex& mutex_;
};

}  // namespace forefetch
