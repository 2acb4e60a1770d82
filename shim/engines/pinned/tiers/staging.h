// The device memory in which packed copies arrive from the host, and wait to be unpacked.
#pragma once

#include <optional>

#include "absl/container/btree_set.h"
#include "absl/synchronization/mutex.h"
#include "shim/engines/pinned/tiers/chunk_store.h"

namespace forefetch::pinned {

// It lends single pages, so that copies of any size share it and no chunk is made while data
// streams. Thread-safe.
class Staging {
 public:
  explicit Staging(ChunkStore& card) : card_(card) {}
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging() { card_.Give(chunks_); }

  // Takes chunks of the card's store.
  void Add(const Backing& chunks) ABSL_LOCKS_EXCLUDED(mutex_);
  // Gives them all back, unless some page is lent.
  void Close() ABSL_LOCKS_EXCLUDED(mutex_);

  // The chunks that it gives have only an alias and a size.
  std::optional<Backing> Lend(Bytes size) ABSL_LOCKS_EXCLUDED(mutex_);
  // Leaves `pages` empty.
  void TakeBack(Backing& pages) ABSL_LOCKS_EXCLUDED(mutex_);

  Bytes size() const { return size_; }
  Bytes room() const { return room_; }

 private:
  void Free(const Backing& chunks) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  ChunkStore& card_;
  std::atomic<Bytes> size_ = 0;
  std::atomic<Bytes> room_ = 0;
  absl::Mutex mutex_;
  Backing chunks_ ABSL_GUARDED_BY(mutex_);
  absl::btree_set<CUdeviceptr> free_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace forefetch::pinned
