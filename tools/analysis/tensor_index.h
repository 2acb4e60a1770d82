// Answers which tensor held a place in an allocation at a given time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <limits>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "tracer/events/events.h"

namespace forefetch {

// Takes tensors and their frees in the order of the file, and answers for any time, in any order.
class TensorIndex {
 public:
  static constexpr std::uint64_t kForever = std::numeric_limits<std::uint64_t>::max();

  // One tensor. Each span of time includes its start and not its end.
  struct Life {
    tracer::Place place;
    std::uint64_t size = 0;
    std::uint64_t begin_ns = 0;
    std::uint64_t freed_ns = kForever;
    std::uint64_t replaced_ns = kForever;  // When a later tensor first overlapped it.
    std::uint64_t number = 0;              // For the index's owner to fill in.
  };
  // Whether a freed tensor still answers for its place, until it is replaced.
  enum class Match : std::uint8_t { kLive, kLiveOrFreed };
  // A stretch of one tensor, or with null of none.
  struct Part {
    const Life* tensor;
    tracer::Place place;
    std::uint64_t bytes;
  };

  TensorIndex() = default;
  TensorIndex(TensorIndex&&) = default;  // NOLINT(performance-noexcept-*): a deque's allocates.
  TensorIndex& operator=(TensorIndex&&) = default;

  // Unless `keep` is set, the tensor only ends those that it overlaps. Returns whether it is a new
  // one, and not one announced again.
  bool Add(const tracer::Tensor& tensor, bool keep = true);
  void Remove(const tracer::TensorFree& free);
  void Remove(const tracer::Free& free);

  const Life* Find(tracer::Place place, std::uint64_t time_ns, Match match = Match::kLive) const;
  // Cuts a range at the edges of tensors, and visits the parts in order.
  void ForEachPart(tracer::Place place, std::uint64_t bytes, std::uint64_t time_ns, Match match,
                   absl::FunctionRef<void(const Part&)> visit) const;

  // In the order made. They never move.
  std::deque<Life>& lives() { return lives_; }
  const std::deque<Life>& lives() const { return lives_; }

 private:
  // An interval tree with no nodes. A tensor is filed under its anchor: of the numbers above its
  // offset and up to its end, the one with the most trailing zeros. Tensors with one anchor
  // overlap, so they follow one another in time; and a byte has one possible anchor for each count
  // of zeros.
  struct Allocation {
    using Lives = std::vector<const Life*>;

    const Life* At(const Lives& lives, std::uint64_t time_ns, Match match) const;
    const Life* Find(std::uint64_t offset, std::uint64_t time_ns, Match match) const;

    absl::btree_map<std::uint64_t, Lives> by_anchor;
    std::uint64_t lowest_bits = 0;                 // Of every anchor.
    absl::btree_map<std::uint64_t, Life*> latest;  // Those not yet replaced, by offset.
    std::uint64_t now_ns = 0;                      // Threads' clocks may cross; this never falls.
    std::uint64_t freed_ns = kForever;
  };

  std::deque<Life> lives_;
  absl::flat_hash_map<tracer::AllocationId, Allocation> allocations_;
};

}  // namespace forefetch
