// Holds encoded events between the threads that record them and the one that writes them.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "tracer/events/events.h"

namespace forefetch::tracer {

// Thread-safe. Each thread fills a buffer of its own (past kThreads they share), and full buffers
// queue up to `capacity` bytes. Beyond that, events are dropped and counted.
class EventBuffers {
 public:
  struct Chunk {
    std::string encoded;
    std::uint64_t events = 0;
  };
  struct Batch {
    // Allocations, tensors and kernel names come first, to precede the events that name them.
    std::vector<Chunk> chunks;
    std::uint64_t dropped = 0;
  };

  explicit EventBuffers(std::size_t capacity) : capacity_(capacity) {}

  // While closed, which it is at first, Add() ignores events. After Close(), one Take() gets all.
  void Open() { open_ = true; }
  void Close() { open_ = false; }

  void Add(const Event& event);
  Batch Take();

 private:
  static constexpr std::size_t kThreads = 64;

  struct alignas(64) Buffer {
    absl::Mutex mutex;
    Chunk filling ABSL_GUARDED_BY(mutex);
  };

  Buffer& ThisThreadsBuffer();
  void Enqueue(Buffer& buffer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(buffer.mutex);

  const std::size_t capacity_;
  std::atomic<bool> open_{false};
  std::atomic<std::uint64_t> dropped_{0};
  std::array<Buffer, kThreads> buffers_;
  Buffer definitions_;

  absl::Mutex queue_mutex_;  // Taken after a buffer's.
  std::vector<Chunk> queued_events_ ABSL_GUARDED_BY(queue_mutex_);
  std::vector<Chunk> queued_definitions_ ABSL_GUARDED_BY(queue_mutex_);
  std::size_t queued_bytes_ ABSL_GUARDED_BY(queue_mutex_) = 0;
};

}  // namespace forefetch::tracer
