// Keeps allocations that were freed without a wait, for reuse in stream order.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/functional/function_ref.h"
#include "shim/cuda/cuda_handles.h"
#include "shim/memory/range.h"

namespace forefetch {

// The work that may still use a freed range is on streams that we may never have seen. So before
// a range is reused, the new stream waits, on the device, for one event that covers the whole
// context. The host never waits, and one such fence serves every range freed before it.
//
// Not thread-safe.
class ReuseCache {
 public:
  // Nothing when a fence cannot be recorded now.
  using RecordFence = absl::FunctionRef<std::optional<Event>()>;

  // What to allocate for a request, so that the range fits similar requests later.
  static Bytes SizeClass(Bytes size);

  // `ordered_in` is a stream in which the range's earlier uses are known to come first, or null.
  void Put(Range range, CUstream ordered_in);
  // A range of the class or slightly larger, safe for work that `stream` gets from now on. Unless
  // `insist`, a few small ranges are not worth a fence.
  std::optional<Range> Take(Bytes size_class, CUstream stream, bool insist, RecordFence record);
  // Removes ranges, longest unused first, until at most `keep` bytes are left.
  std::vector<Range> Shed(Bytes keep);

  // A new stream may get the same handle.
  void ForgetStream(CUstream stream);

  Bytes bytes() const { return bytes_; }

 private:
  struct Entry {
    std::uint64_t address;
    CUstream ordered_in;
    std::uint64_t number;  // In order of freeing.
  };

  bool WaitForFence(CUstream stream, std::uint64_t number);

  absl::btree_map<Bytes, std::deque<Entry>> classes_;  // None is empty.
  Bytes bytes_ = 0;
  std::uint64_t freed_ = 0;

  Event fence_;
  std::uint64_t fenced_ = 0;  // Entries below this number were freed before `fence_`.
  CUstream last_waiter_ = nullptr;
  std::uint64_t last_waiter_fenced_ = 0;
};

}  // namespace forefetch
