// The figures that every table of a report shares, and their sums over spans of a run.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "tools/analysis/profile_index.h"

namespace forefetch {

inline constexpr std::size_t kMaxRows = std::size_t{1} << 16;
inline constexpr const char* kOthers = "(others)";

// The key's row, or the row of `overflow` once the table is full.
template <typename Map, typename Key, typename Overflow>
auto& RowOf(Map& map, const Key& key, const Overflow& overflow) {
  if (const auto row = map.find(key); row != map.end()) return row->second;
  return map.size() < kMaxRows ? map[key] : map[overflow];
}

// Bytes are those that paging moved: the program's own copies are not among them.
#define FOREFETCH_TALLY(X) \
  X(launches)              \
  X(kernel_runs)           \
  X(bytes_discarded)       \
  X(gpu_ns) X(gpu_faults) X(cpu_faults) X(misses) X(stall_ns) X(bytes_to_gpu) X(bytes_to_host)

struct Tally {
#define FOREFETCH_MEMBER(name) std::uint64_t name = 0;
  FOREFETCH_TALLY(FOREFETCH_MEMBER)
#undef FOREFETCH_MEMBER

  Tally& operator+=(const Tally& other) {
#define FOREFETCH_ADD(name) name += other.name;
    FOREFETCH_TALLY(FOREFETCH_ADD)
#undef FOREFETCH_ADD
    return *this;
  }
  Tally& operator-=(const Tally& other) {
#define FOREFETCH_SUBTRACT(name) name -= other.name;
    FOREFETCH_TALLY(FOREFETCH_SUBTRACT)
#undef FOREFETCH_SUBTRACT
    return *this;
  }
};

// What a table ranks its rows by, the highest first.
inline auto Harm(const Tally& tally) {
  return std::tuple(tally.gpu_faults + tally.cpu_faults + tally.misses,
                    tally.bytes_to_gpu + tally.bytes_to_host, tally.bytes_discarded, tally.gpu_ns,
                    tally.launches);
}

// Sums tallies over a profile's steps and ranges. They may nest and overlap, so an event is added
// once, between two neighbouring span edges, and a span is then a difference of running totals.
class SpanSums {
 public:
  explicit SpanSums(const ProfileIndex& index);

  void Add(tracer::LaunchIndex launch, std::uint64_t time_ns, const Tally& tally);
  // Call once, after the last Add() and before the first Of().
  void Finish();
  Tally Of(const Span& span) const;

 private:
  struct Axis {
    std::vector<std::uint64_t> edges;
    std::vector<Tally> below;  // below[i]: what lies below edges[i]; the last is everything.

    Tally Between(std::uint64_t first, std::uint64_t end) const;
  };

  std::uint64_t EndOf(const Span& span) const;

  std::uint64_t end_ns_;
  Axis launches_;
  Axis times_;
};

}  // namespace forefetch
