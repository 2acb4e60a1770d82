// One engine's reason to keep launches off the fast path, and when that reason ends.
#pragma once

#include <cstdint>
#include <optional>

namespace forefetch {

// Memory may fit for a moment in every step, as it does when training drops its gradients. Leaving
// then would cost the plan, so each time that pressure returns, the next calm must last longer.
//
// Guarded by its engine's lock.
class Pressure {
 public:
  Pressure() = default;
  Pressure(const Pressure&) = delete;
  Pressure& operator=(const Pressure&) = delete;
  ~Pressure() { Lower(); }

  bool on() const { return on_; }
  // Whether a launch has since found more live memory than fits. Otherwise discards are enough.
  bool overflowed() const { return overflowed_; }
  void Raise();
  // For a warm start: raises it until a launch has found that memory is short.
  void Anticipate();

  // Returns whether memory has fitted for long enough. `Lower` or `Persist` then follows. Unless it
  // fits `easily`, that takes longer than most steps do.
  bool Observe(bool fits, bool easily = true);
  void Lower();
  void Persist();

 private:
  bool on_ = false;
  bool overflowed_ = false;
  bool anticipated_ = false;
  // These count the process's launches.
  std::optional<std::uint64_t> fits_since_;
  std::uint64_t patience_ = 0;
};

}  // namespace forefetch
