// A large allocation: a fixed address whose backing changes.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "prefetch/model/outlook.h"
#include "shim/cuda/lanes.h"
#include "shim/engines/device_engine.h"
#include "shim/engines/pinned/movers/checksum.h"
#include "shim/engines/pinned/tiers/mapping.h"

namespace forefetch::pinned {

enum class State : std::uint8_t {
  kResident,  // Mapped, to device memory.
  kFar,       // Mapped, to host memory in whole or (when too large to stream) in part.
  kAway,      // Unmapped; the data is in `copy`.
  kMoving,    // One thread owns the backing, and works on it without the lock.
  kLost,      // The driver failed in mid-move. Every use is an error.
};

// Guarded by Residency::mutex, except as kMoving says.
struct Block {
  Block(tracer::AllocationId allocation, std::shared_ptr<Window> within, CUdeviceptr at,
        Bytes bytes, Tick now)
      : id(allocation), window(std::move(within)), address(at), size(bytes), outlook(now) {}

  bool streamable() const { return !stays_mapped; }
  bool in_use() const { return pins > 0 || waiters > 0; }

  const tracer::AllocationId id;
  const std::shared_ptr<Window> window;
  const CUdeviceptr address;
  const Bytes size;

  State state = State::kMoving;
  Backing backing;      // Device chunks first.
  Bytes on_device = 0;  // Of `backing`.
  Backing copy;         // A streamed block's host memory, which it keeps while it is on the card.
  std::optional<Digest> copy_digest;
  int dirty_streak = 0;  // Departures in a row that found it changed.

  bool stays_mapped = false;  // See Residency::KeepMapped.
  bool escaped = false;       // Its address is used where forefetch cannot see.
  bool anchored = false;      // Another context uses it, so not even a drain may move it.
  bool oversized = false;     // Too large to stream, so it may be split between device and host.
  std::optional<Placement> placement;  // Under the current plan.

  int pins = 0;     // Calls that count on its being mapped.
  int waiters = 0;  // Calls that are about to.
  Mentions mentions;
  Outlook outlook;

  bool evicting = false;                     // Asked to leave, and not yet unmapped.
  std::optional<std::vector<Event>> fences;  // Once its grace is over: what unmapping waits for.
  std::optional<Tick> fetch_due;             // Its key in the fetch queue.
  bool fetch_is_miss = false;

  // Time that kernels have lost to reading it far, and since when.
  double debt_ns = 0;
  Tick debt_since = 0;
};

}  // namespace forefetch::pinned
