// Which of the program's streams have named a segment, and events that show when they are past it.
#pragma once

#include <cuda.h>

#include <memory>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "prefetch/model/use.h"
#include "shim/cuda/cuda_handles.h"

namespace forefetch {

// One stream of the program's. Like the rest of this file, guarded by its engine's lock.
class Lane {
 public:
  explicit Lane(CUstream stream) : stream_(stream) {}

  void NoteLaunch();
  // An event after everything launched so far. Never call it while the stream may be capturing.
  const Event& Mark();
  Tick launches() const { return launches_; }

 private:
  CUstream stream_;
  Tick launches_ = 0;
  Tick marked_at_ = 0;
  Event mark_;
};

class Lanes {
 public:
  // The calling thread's view of `stream`.
  const std::shared_ptr<Lane>& Of(CUstream stream);
  // Call before the stream is destroyed.
  void Close(CUstream stream);
  std::vector<Event> MarkAll();

 private:
  absl::flat_hash_map<std::pair<CUstream, std::size_t>, std::shared_ptr<Lane>> lanes_;
};

class Mentions {
 public:
  void Add(const std::shared_ptr<Lane>& lane, Tick now);
  // Whether each stream that named the segment has launched `grace` more since, or last named it
  // no later than `long_ago`.
  bool Behind(Tick grace, Tick long_ago) const;
  std::vector<Event> Mark() const;
  void Clear() { mentions_.clear(); }

 private:
  struct Latest {
    std::shared_ptr<Lane> lane;
    Tick launches;  // The lane's own count.
    Tick tick;
  };

  absl::InlinedVector<Latest, 2> mentions_;
};

}  // namespace forefetch
