// How much memory the engines may use.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "base/units.h"
#include "shim/engines/device_engine.h"

namespace forefetch {

// Device memory left to whatever does not go through an engine: modules, stacks, page tables.
constexpr Bytes Headroom(Bytes card_bytes) { return std::clamp(card_bytes / 32, MiB(8), GiB(1)); }

// What an engine that holds `held` bytes of the card may hold in all: the budget, or less if the
// rest of the card is taken.
Bytes DeviceAllowance(const EngineSetup& setup, Bytes held);

// An amount that a process's engines share. Thread-safe.
class Quota {
 public:
  explicit Quota(Bytes limit) : limit_(limit) {}

  [[nodiscard]] bool Take(Bytes bytes);
  void Return(Bytes bytes) { taken_ -= bytes; }
  Bytes limit() const { return limit_; }
  Bytes left() const { return limit_ - taken_.load(); }

 private:
  const Bytes limit_;
  std::atomic<Bytes> taken_ = 0;
};

// The process's host memory for data that is off the cards, as the summary counts it.
class HostLedger {
 public:
  explicit HostLedger(Bytes budget) : quota_(budget) {}

  [[nodiscard]] bool Take(Bytes bytes);
  void Return(Bytes bytes);
  Bytes left() const { return quota_.left(); }

  // What is reserved counts against the budget, and as memory only once it is redeemed.
  [[nodiscard]] bool Reserve(Bytes bytes) { return quota_.Take(bytes); }
  void Unreserve(Bytes bytes) { quota_.Return(bytes); }
  static void Redeem(Bytes bytes);
  // The reverse: memory has been freed, and its budget stays reserved.
  static void Pawn(Bytes bytes);

 private:
  Quota quota_;
};

// Says, once, that a request is refused for want of host budget. CUDA's error names only the card.
void ExplainOutOfMemory(Bytes request);

}  // namespace forefetch
