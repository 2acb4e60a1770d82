// The two places where one device's segments can be, and the link between them.
#pragma once

#include <vector>

#include "absl/synchronization/mutex.h"
#include "prefetch/model/engine_traits.h"
#include "shim/cuda/cuda_handles.h"
#include "shim/engines/pinned/tiers/chunk_store.h"

namespace forefetch::pinned {

enum class Tier : bool { kCard, kHost };

// Thread-safe.
class Tiers {
 public:
  Tiers(CUdevice device, HostLedger& ledger)
      : card(device, nullptr), host(device, &ledger), device_(device), accessors_{device} {}

  ChunkStore card;
  ChunkStore host;

  ChunkStore& operator[](Tier tier) { return tier == Tier::kCard ? card : host; }
  // All that segments could have, in both.
  Bytes obtainable() const { return card.limit() + host.obtainable(); }
  // Leaves `chunks` empty.
  void Give(Backing& chunks);

  CUdevice device() const { return device_; }
  // The devices for which segments are mapped: this one and its peers.
  std::vector<CUdevice> accessors() const ABSL_LOCKS_EXCLUDED(mutex_);
  // False if it is one already.
  bool AddAccessor(CUdevice peer) ABSL_LOCKS_EXCLUDED(mutex_);

  // What moves cost, as far as they have been measured.
  Costs costs() const ABSL_LOCKS_EXCLUDED(mutex_);
  void NoteTransfer(Bytes bytes, const Event& start, const Event& end) ABSL_LOCKS_EXCLUDED(mutex_);
  void NoteDeparture(bool dirty) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  const CUdevice device_;

  mutable absl::Mutex mutex_;
  std::vector<CUdevice> accessors_ ABSL_GUARDED_BY(mutex_);
  Costs costs_ ABSL_GUARDED_BY(mutex_) = kPinnedTraits.costs;
  bool link_measured_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace forefetch::pinned
