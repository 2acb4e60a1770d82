// Answers which allocation held an address at a given time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "tracer/events/events.h"

namespace forefetch::tracer {

// CUPTI reports a fault well after it happened, when the address may already have been freed and
// reused, so the latest frees are remembered too. Not thread-safe.
class AddressMap {
 public:
  // Returns false if the allocation is already live.
  bool Add(const Allocation& allocation);
  void Remove(const Free& free);
  Place Find(std::uint64_t address, std::uint64_t time_ns) const;

 private:
  static constexpr std::size_t kFreesKept = 4096;

  absl::btree_map<std::uint64_t, Allocation> live_;
  absl::flat_hash_map<AllocationId, std::uint64_t> addresses_;
  std::deque<Allocation> freed_;  // Newest first.
};

}  // namespace forefetch::tracer
