#include "shim/cuda/launch_gate.h"

#include "absl/time/clock.h"

namespace forefetch {
namespace {

// The gate closes only for drains, which last milliseconds, so polling costs little.
void Pause() { absl::SleepFor(absl::Microseconds(50)); }

}  // namespace

void LaunchGate::Enter() noexcept {
  while ((word_.fetch_add(1, std::memory_order_acquire) & kClosed) != 0) {
    Leave();
    while (Has(kClosed)) Pause();
  }
}

void LaunchGate::Set(Reason reason, bool on) noexcept {
  if (on) {
    word_.fetch_or(reason);
  } else {
    word_.fetch_and(~reason);
  }
}

bool LaunchGate::Close(absl::Duration limit) noexcept {
  const absl::Time deadline = absl::Now() + limit;
  while ((word_.fetch_or(kClosed) & kClosed) != 0) {
    if (absl::Now() > deadline) return false;
    Pause();
  }
  while ((word_.load() & kInside) != 0) {
    if (absl::Now() > deadline) {
      Open();
      return false;
    }
    Pause();
  }
  return true;
}

}  // namespace forefetch
