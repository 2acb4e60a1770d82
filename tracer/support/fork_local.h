// A process-wide object that a forked child does not inherit.
#pragma once

#include <pthread.h>

#include <atomic>
#include <memory>

namespace forefetch::tracer {

// The object is made on first use and never destroyed, so static destructors and threads that
// outlive main may use it. A forked child abandons its copy, whose locks may be held by threads
// that it does not have, after calling T::AbandonInChild(), which must take no lock.
template <typename T>
class ForkLocal {
 public:
  static T& Get() {
    T* current = Peek();
    if (current != nullptr) return *current;
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
      if (T* inherited = instance_.exchange(nullptr)) inherited->AbandonInChild();
    });
    auto fresh = std::make_unique<T>();
    return instance_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
  }

  // Null until Get() has been called in this process.
  static T* Peek() { return instance_.load(std::memory_order_acquire); }

 private:
  static inline std::atomic<T*> instance_{nullptr};
};

}  // namespace forefetch::tracer
