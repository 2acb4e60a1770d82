// What this process has done so far: the source of the exit summary and of live statistics.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// Each name is also a key of the summary's JSON.
#define FOREFETCH_COUNTERS(X) \
  X(gpu_budget)               \
  X(host_budget)              \
  X(allocations)              \
  X(allocated_bytes)          \
  X(peak_allocated_bytes)     \
  X(device_bytes)             \
  X(peak_device_bytes)        \
  X(host_bytes)               \
  X(peak_host_bytes)          \
  X(streamed_bytes)           \
  X(far_bytes)                \
  X(launches)                 \
  X(bytes_to_gpu)             \
  X(bytes_to_host)            \
  X(bytes_found_clean)        \
  X(prefetches)               \
  X(misses)                   \
  X(drains)                   \
  X(escapes)                  \
  X(resyncs)                  \
  X(stall_ns)                 \
  X(gpu_faults)               \
  X(plans)                    \
  X(cycle_launches)           \
  X(cycles_replayed)          \
  X(planned_bytes_per_cycle)  \
  X(furthest_next_use_bytes)  \
  X(tensors)                  \
  X(bytes_discarded)          \
  X(examined_launches)        \
  X(bytes_copied_early)       \
  X(pointer_tables)           \
  X(short_launches)           \
  X(packed_bytes)             \
  X(peak_packed_bytes)        \
  X(packed_device_bytes)      \
  X(packed_host_bytes)        \
  X(bytes_packed)             \
  X(bytes_unpacked)           \
  X(graph_launches)           \
  X(graphs_cut)               \
  X(graph_slices)             \
  X(graphs_leased)

namespace forefetch {

using Counter = std::atomic<std::uint64_t>;

// Holds no pointer, so that another process can read a copy.
struct Counters {
#define FOREFETCH_MEMBER(name) Counter name;
  FOREFETCH_COUNTERS(FOREFETCH_MEMBER)
#undef FOREFETCH_MEMBER
  std::atomic<bool> faults_recorded;  // Until set, gpu_faults is unknown rather than 0.
  std::atomic<bool> replay;           // Whether replay has taken hold.
};

inline Counters& ProcessCounters() {
  static constinit Counters counters{};
  return counters;
}

// Adds to `level`, and raises `peak` to match.
inline void AddWithPeak(Counter& level, Counter& peak, std::uint64_t amount) {
  const std::uint64_t now = level.fetch_add(amount, std::memory_order_relaxed) + amount;
  std::uint64_t highest = peak.load(std::memory_order_relaxed);
  while (highest < now && !peak.compare_exchange_weak(highest, now, std::memory_order_relaxed)) {
  }
}

// The part of the summary that is words.
struct Remarks {
  std::string engine = "none";
  std::string engine_reason;
  std::vector<std::string> notes;
};

void SetEngine(std::string_view name, std::string_view reason);
// Adds a sentence to the summary, unless it is there already. The first 32 are kept.
void AddNote(std::string_view text);
void RemoveNote(std::string_view text);
Remarks ProcessRemarks();

// The counters and remarks as one JSON object.
std::string StatsJson();

}  // namespace forefetch
