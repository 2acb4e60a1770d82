// Byte counts, and sizes that a user may give as a share of something.
#pragma once

#include <cstdint>
#include <string>

namespace forefetch {

using Bytes = std::uint64_t;

constexpr Bytes KiB(std::uint64_t count) { return count << 10U; }
constexpr Bytes MiB(std::uint64_t count) { return count << 20U; }
constexpr Bytes GiB(std::uint64_t count) { return count << 30U; }

constexpr Bytes RoundDown(Bytes value, Bytes multiple) { return value - (value % multiple); }
// Wraps if the result does not fit, so bound a caller's size first.
constexpr Bytes RoundUp(Bytes value, Bytes multiple) {
  return RoundDown(value + multiple - 1, multiple);
}

constexpr Bytes Minus(Bytes from, Bytes amount) { return from > amount ? from - amount : 0; }

// Three significant digits in binary units: "512 B", "1.5 GiB", "768 MiB".
std::string FormatBytes(Bytes bytes);

// A number of bytes, or a percentage of a whole that is known only later.
class SizeSetting {
 public:
  static constexpr SizeSetting Absolute(Bytes bytes) { return {bytes, 0}; }
  static constexpr SizeSetting Percent(double percent) { return {0, percent}; }

  constexpr bool is_percentage() const { return percent_ > 0; }
  constexpr Bytes Resolve(Bytes whole) const {
    return is_percentage() ? static_cast<Bytes>(static_cast<long double>(whole) * percent_ / 100)
                           : bytes_;
  }

 private:
  constexpr SizeSetting(Bytes bytes, double percent) : bytes_(bytes), percent_(percent) {}

  Bytes bytes_;
  double percent_;
};

}  // namespace forefetch
