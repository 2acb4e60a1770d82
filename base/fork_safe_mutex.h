// A mutex that fork handlers may hold across fork(), with thread-safety annotations.
#pragma once

#include <mutex>

#include "absl/base/thread_annotations.h"

namespace forefetch {

// absl::Mutex cannot be unlocked in a forked child while it has waiters. This one can.
class ABSL_LOCKABLE ForkSafeMutex {
 public:
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  void Unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

class ABSL_SCOPED_LOCKABLE ForkSafeLock {
 public:
  explicit ForkSafeLock(ForkSafeMutex* mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex->Lock();
  }
  ForkSafeLock(const ForkSafeLock&) = delete;
  ForkSafeLock& operator=(const ForkSafeLock&) = delete;
  ~ForkSafeLock() ABSL_UNLOCK_FUNCTION() { mutex_->Unlock(); }

 private:
  ForkSafeMutex* mutex_;
};

}  // namespace forefetch
