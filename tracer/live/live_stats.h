// Publishes the process's counters for `forefetch watch`.
//
// They go into an anonymous file (memfd), which another process opens through /proc/PID/fd. The
// kernel lets only the same user do that, and the file ends with the process however that ends.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "tracer/events/events.h"

namespace forefetch::tracer {

// The runtime calls this once, after the first cuInit. A failure is only logged.
void StartPublishing(std::string_view engine, const std::vector<Device>& devices) noexcept;

// Counts are since the process started, and at most a tenth of a second old.
struct LiveStats {
  static constexpr std::uint64_t kLayout = 0x0002'4556'494c'4646;  // "FFLIVE", version 2.
  static constexpr const char* kFileName = "forefetch-live";
  static constexpr std::size_t kDevices = 16;
  using Name = std::array<char, 48>;  // Terminated.

  std::uint64_t layout = kLayout;
  Name engine{};
  std::array<Name, kDevices> active_devices{};  // UUIDs of those with a context; "" ends the list.
  std::uint64_t device_bytes = 0;
  std::uint64_t allocated_bytes = 0;
  std::uint64_t bytes_to_gpu = 0;
  std::uint64_t bytes_to_host = 0;
  std::uint64_t bytes_discarded = 0;
  std::uint64_t launches = 0;
  std::uint64_t misses = 0;
  std::uint64_t gpu_faults = 0;
  std::uint64_t faults_recorded = 0;  // 1 while gpu_faults is counting.
  std::uint64_t checksum = 0;         // Of all before it, so that a reader can tell a torn copy.

  std::uint64_t Checksum() const;
};

}  // namespace forefetch::tracer
