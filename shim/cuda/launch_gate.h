// The one word that every launch passes, and by which an engine holds launches back.
#pragma once

#include <atomic>
#include <cstdint>

#include "absl/time/time.h"

namespace forefetch {

class LaunchGate {
 public:
  // Why launches must take the slow path.
  enum Reason : std::uint64_t {
    kFirstLaunch = 1U << 24U,  // An engine has yet to learn that launches are seen.
    kRecording = 1U << 26U,
    kCapturing = 1U << 27U,
    kClosed = 1U << 28U,
    kPressure = 0xffff'ffff'0000'0000,  // Counts the engines that are short of memory.
  };

  // The fast path: one atomic addition and one branch. `Leave` follows success.
  bool TryEnter() noexcept {
    if ((word_.fetch_add(1, std::memory_order_acquire) & ~kInside) == 0) [[likely]]
      return true;
    Leave();
    return false;
  }
  // Waits while the gate is closed.
  void Enter() noexcept;
  void Leave() noexcept { word_.fetch_sub(1, std::memory_order_release); }

  // For any reason but kPressure, which each engine raises and lowers in turn.
  void Set(Reason reason, bool on) noexcept;
  void RaisePressure() noexcept { word_ += kOneEngine; }
  void LowerPressure() noexcept { word_ -= kOneEngine; }
  // For a forked child, which has none of the threads that were inside.
  void Reset() noexcept { word_ = 0; }
  bool Has(Reason reason) const noexcept { return (word_.load() & reason) != 0; }
  bool HasOnlyPressure() const noexcept { return (word_.load() & ~(kInside | kPressure)) == 0; }

  // Holds new launches and waits for those inside the driver. On success `Open` must follow.
  [[nodiscard]] bool Close(absl::Duration limit) noexcept;
  void Open() noexcept { Set(kClosed, false); }

 private:
  static constexpr std::uint64_t kInside = kFirstLaunch - 1;
  static constexpr std::uint64_t kOneEngine = std::uint64_t{1} << 32U;

  std::atomic<std::uint64_t> word_ = 0;
};

inline LaunchGate& Gate() {
  static constinit LaunchGate gate;
  return gate;
}

}  // namespace forefetch
