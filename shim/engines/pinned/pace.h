// How fast the program launches when nothing holds it up.
#pragma once

#include <cstdint>

#include "prefetch/model/use.h"

namespace forefetch::pinned {

// Guarded by the engine's lock.
class Pace {
 public:
  // These bracket the time for which the engine may stall a launch.
  void Arrive(Tick tick, std::int64_t now_ns) {
    const auto launches = static_cast<double>(tick - tick_);
    const auto ns = static_cast<double>(now_ns - left_ns_);
    // Longer than that, the program has been waiting for the GPU, or doing something else.
    if (launches > 0 && ns >= 0 && ns < kLongestPause + (launches * kSlowestLaunch)) {
      ns_ += ns - (ns_ * kForgotten);
      launches_ += launches - (launches_ * kForgotten);
    }
    tick_ = tick;
  }
  void Leave(std::int64_t now_ns) { left_ns_ = now_ns; }

  double launch_ns() const { return launches_ > 0 ? ns_ / launches_ : 0; }

 private:
  static constexpr double kLongestPause = 200e3;
  static constexpr double kSlowestLaunch = 50e3;
  static constexpr double kForgotten = 1.0 / 256;

  Tick tick_ = 0;
  std::int64_t left_ns_ = 0;
  double ns_ = 0;
  double launches_ = 0;
};

}  // namespace forefetch::pinned
