// The two places where one device's segments can be, and the link between them.
#pragma once

#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "prefetch/model/engine_traits.h"
#include "shim/cuda/cuda_handles.h"
#include "shim/engines/pinned/codec/codec.h"
#include "shim/engines/pinned/tiers/staging.h"

namespace forefetch::pinned {

enum class Tier : bool { kCard, kHost };

// At its peak, by the driver's account. 0 if it does not say.
double MemoryBytesPerNs(CUdevice device);

// Thread-safe.
class Tiers {
 public:
  Tiers(CUdevice device, HostLedger& ledger);
  Tiers(const Tiers&) = delete;
  Tiers& operator=(const Tiers&) = delete;
  ~Tiers() { EndAssurance(); }

  ChunkStore card;
  ChunkStore host;
  Staging staging{card};
  std::unique_ptr<const Codec> codec;  // Set before the movers start, if anything may be packed.
  std::atomic<Bytes> incoming = 0;     // Being allocated, and perhaps not yet segments.

  ChunkStore& operator[](Tier tier) { return tier == Tier::kCard ? card : host; }
  // All that segments could have, in both.
  Bytes obtainable() const { return card.limit() + host.obtainable(); }
  // Leaves `chunks` empty.
  void Give(Backing& chunks);

  // Unpacking needs room for both forms at once, in whichever tier has it.
  Bytes UnpackingMargin() const;
  // Makes sure of the budget for that, and for all of `raw` bytes of segments unpacked. Other
  // devices share the host's, and must not take what packing has saved.
  [[nodiscard]] bool AssureUnpacking(Bytes raw);
  void EndAssurance();
  bool assured() const { return assured_; }

  CUdevice device() const { return device_; }
  // The devices for which segments are mapped: this one and its peers.
  std::vector<CUdevice> accessors() const ABSL_LOCKS_EXCLUDED(mutex_);
  // False if it is one already.
  bool AddAccessor(CUdevice peer) ABSL_LOCKS_EXCLUDED(mutex_);

  // What moves cost, as far as they have been measured.
  Costs costs() const ABSL_LOCKS_EXCLUDED(mutex_);
  void NoteTransfer(Bytes bytes, const Event& start, const Event& end) ABSL_LOCKS_EXCLUDED(mutex_);
  void NoteUnpacking(Bytes bytes, const Event& start, const Event& end) ABSL_LOCKS_EXCLUDED(mutex_);
  void NoteDeparture(bool dirty) ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  void RecordRates() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const CUdevice device_;
  std::atomic<bool> assured_ = false;

  mutable absl::Mutex mutex_;
  std::vector<CUdevice> accessors_ ABSL_GUARDED_BY(mutex_);
  Costs costs_ ABSL_GUARDED_BY(mutex_) = kPinnedTraits.costs;
  bool link_measured_ ABSL_GUARDED_BY(mutex_) = false;
  bool unpacking_measured_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace forefetch::pinned
