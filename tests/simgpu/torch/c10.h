// The stand-in for libc10.so: PyTorch's report of a tensor, under its own mangled name.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

namespace c10 {

struct Device {
  std::int8_t type;
  std::int8_t index;
};
inline constexpr Device kCpu{0, -1};
inline constexpr std::int8_t kCuda = 1;

// `size` is negative for a free.
[[gnu::visibility("default")]] void reportMemoryUsageToProfiler(void* address, std::int64_t size,
                                                                std::size_t allocated,
                                                                std::size_t reserved,
                                                                Device device);

// Sums up a series of reports, so that a lost, repeated or altered one shows.
struct Tally {
  void Add(void* address, std::int64_t size, std::size_t allocated, std::size_t reserved,
           Device device) {
    ++(device.type == kCuda ? cuda : others);
    for (const std::uint64_t word :
         {reinterpret_cast<std::uint64_t>(address), static_cast<std::uint64_t>(size), allocated,
          reserved, static_cast<std::uint64_t>(device.type * 256 + device.index)}) {
      digest = (digest ^ word) * 0x100000001B3;
    }
  }
  bool operator==(const Tally&) const = default;

  std::uint64_t cuda = 0;
  std::uint64_t others = 0;
  std::uint64_t digest = 0;
};

// What this library's own reportMemoryUsageToProfiler has heard.
[[gnu::visibility("default")]] Tally Heard();

}  // namespace c10
