// Graphs of forefetch's own, each for a run of a program's kernels in which nothing moves.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "shim/graphs/step.h"

namespace forefetch::graphs {

// For one list of steps. Not thread-safe.
class Slices {
 public:
  // The executable for these kernels, of which the first is at `position` in the list. Null where
  // calls of their own are cheaper: for a short run, or one that has not been seen to recur.
  CUgraphExec Find(std::size_t position, std::span<const Step* const> kernels);
  // When any step has changed.
  void Clear() { slices_.clear(); }

 private:
  struct Destroy {
    void operator()(CUgraphExec executable) const;
  };
  struct Slice {
    std::uint64_t sightings = 0;
    std::unique_ptr<CUgraphExec_st, Destroy> executable;
  };

  absl::flat_hash_map<std::pair<std::size_t, std::size_t>, Slice> slices_;
};

}  // namespace forefetch::graphs
