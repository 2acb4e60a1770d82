#include "shim/engines/pressure.h"

#include <algorithm>
#include <utility>

#include "base/counters.h"
#include "shim/cuda/launch_gate.h"

namespace forefetch {
namespace {

constexpr std::uint64_t kLeastPatience = 16;
constexpr std::uint64_t kLongStep = 4096;
// A calm that outlasts this was no part of a step.
constexpr std::uint64_t kMostPatience = 1 << 15;

std::uint64_t Launches() { return ProcessCounters().launches.load(std::memory_order_relaxed); }

}  // namespace

void Pressure::Raise() {
  if (std::exchange(on_, true)) return;
  Gate().RaisePressure();
  if (!fits_since_) return;
  const std::uint64_t calm = Launches() - *std::exchange(fits_since_, std::nullopt);
  patience_ = calm > 2 * kMostPatience ? 0 : std::clamp(2 * calm, kLeastPatience, kMostPatience);
}

void Pressure::Anticipate() {
  Raise();
  anticipated_ = true;
}

bool Pressure::Observe(bool fits, bool easily) {
  if (!on_) return false;
  overflowed_ |= !fits;
  anticipated_ &= fits;
  if (!fits || anticipated_) {
    fits_since_.reset();
    return false;
  }
  if (!fits_since_) fits_since_ = Launches();
  return Launches() - *fits_since_ >= std::max(patience_, easily || !overflowed_ ? 0 : kLongStep);
}

void Pressure::Lower() {
  overflowed_ = false;
  if (std::exchange(on_, false)) Gate().LowerPressure();
}

void Pressure::Persist() {
  fits_since_.reset();
  patience_ = std::clamp(2 * patience_, kLeastPatience, kMostPatience);
}

}  // namespace forefetch
