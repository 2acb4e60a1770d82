// Prefetches in one direction. The driver does much of a prefetch on the calling thread, so each
// direction has a thread and a stream of its own.
#pragma once

#include <cuda.h>

#include <deque>
#include <future>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "shim/cuda/cuda_handles.h"
#include "shim/memory/range.h"

namespace forefetch::managed {

// Ready once the job is in the stream. Only then does its event exist to be waited on.
using Ticket = std::shared_future<Event>;

// Thread-safe.
class PrefetchQueue {
 public:
  struct Job {
    std::vector<Range> ranges;
    std::vector<Event> after_work;
    std::vector<Ticket> after_jobs;  // Of another queue.
  };

  PrefetchQueue(CUcontext context, CUmemLocation destination, const char* thread_name);
  ~PrefetchQueue() { Stop(); }

  Ticket Push(Job job) ABSL_LOCKS_EXCLUDED(mutex_);
  // Later jobs, and those still waiting, are dropped.
  void Stop() ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void Run() ABSL_LOCKS_EXCLUDED(mutex_);
  Event Issue(const Job& job) const;

  CUcontext context_;
  const CUmemLocation destination_;
  Stream stream_;

  absl::Mutex mutex_;
  std::deque<std::pair<Job, std::promise<Event>>> jobs_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
  const bool has_thread_ = thread_.joinable();
};

}  // namespace forefetch::managed
