#pragma once

#include <cstdint>

namespace simgpu {

#define SIMGPU_COUNTERS(X) \
  X(simulated_ns)          \
  X(kernel_ns)             \
  X(launches)              \
  X(checksum_launches)     \
  X(codec_launches)        \
  X(graph_launches)        \
  X(graph_nodes_run)       \
  X(gpu_faults)            \
  X(cpu_faults)            \
  X(bytes_to_gpu)          \
  X(bytes_to_host)         \
  X(bytes_between_gpus)    \
  X(copied_to_gpu)         \
  X(copied_to_host)        \
  X(migrated_to_gpu)       \
  X(migrated_to_host)      \
  X(prefetched_to_gpu)     \
  X(prefetched_to_host)    \
  X(evicted_bytes)         \
  X(discarded_bytes)       \
  X(far_bytes)             \
  X(prefetch_calls)        \
  X(managed_allocations)   \
  X(device_allocations)    \
  X(host_allocations)      \
  X(physical_allocations)  \
  X(driver_allocations)    \
  X(device_bytes)          \
  X(peak_device_bytes)     \
  X(pinned_bytes)          \
  X(peak_pinned_bytes)     \
  X(bytes_pinned)          \
  X(managed_host_bytes)    \
  X(live_allocations)      \
  X(live_handles)          \
  X(live_mappings)         \
  X(live_reservations)     \
  X(live_events)           \
  X(live_streams)          \
  X(illegal_accesses)      \
  X(invalidated_captures)  \
  X(driver_calls)          \
  X(injected_failures)

struct Stats {
#define SIMGPU_MEMBER(name) std::uint64_t name = 0;
  SIMGPU_COUNTERS(SIMGPU_MEMBER)
#undef SIMGPU_MEMBER
};

}  // namespace simgpu
