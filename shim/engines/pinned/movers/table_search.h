// Looks for pointer tables that kernels have built in small device buffers.
#pragma once

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "shim/cuda/cuda_handles.h"
#include "shim/engines/device_engine.h"
#include "shim/engines/pinned/segments/segment_table.h"

namespace forefetch::pinned {

// Thread-safe.
class TableSearch {
 public:
  explicit TableSearch(CUdevice device) : device_(device) {}
  TableSearch(const TableSearch&) = delete;
  TableSearch& operator=(const TableSearch&) = delete;
  ~TableSearch();

  void AddRegion(Span region) ABSL_LOCKS_EXCLUDED(mutex_);
  // Waits for a search under way, so call it without the table's lock.
  void RemoveRegion(Range region) ABSL_LOCKS_EXCLUDED(reading_, mutex_);
  void NoteTensor(Range tensor, bool alive) ABSL_LOCKS_EXCLUDED(mutex_);
  // Reports are about to go unheard.
  void ForgetTensors() ABSL_LOCKS_EXCLUDED(mutex_);

  // Whether many searches have found no address at all in the buffers that the kernel was given.
  bool Trusts(KernelKey kernel) const ABSL_LOCKS_EXCLUDED(mutex_);
  std::shared_ptr<SmallBuffer> BufferAt(const SmallAccess& access) ABSL_LOCKS_EXCLUDED(mutex_);

  // These need the table's lock held, and let go of it. What they find, they note in the table.
  // Searches the buffers that kernels were given beside the segment. Returns whether it may leave.
  bool Clears(SegmentTable& table, const SegmentTable::Claim& claim);
  // During a drain: launches that went unexamined may have stored any address in any buffer.
  void SearchAll(SegmentTable& table);

 private:
  struct Known {
    Bytes size;
    std::shared_ptr<SmallBuffer> buffer{};  // Made when a kernel is first given it.
  };
  struct Piece {
    tracer::Place place;
    Range range;
  };
  using KnownByStart = absl::btree_map<CUdeviceptr, Known>;

  void Judge(const Witnesses& witnesses, bool clean) ABSL_LOCKS_EXCLUDED(mutex_);
  void Free(Range range) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Visits the aligned words of those ranges that still exist. False if they cannot be read.
  bool Read(std::vector<Range> ranges, absl::FunctionRef<void(std::span<const CUdeviceptr>)> visit)
      ABSL_LOCKS_EXCLUDED(reading_, mutex_);
  std::vector<Range> Regions() const ABSL_LOCKS_EXCLUDED(mutex_);
  // Joins the ranges that overlap, and leaves out what is gone.
  std::vector<Piece> Readable(std::vector<Range> ranges) const ABSL_LOCKS_EXCLUDED(mutex_);

  const CUdevice device_;
  absl::Mutex reading_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::optional<Stream> stream_ ABSL_GUARDED_BY(reading_);
  void* words_ ABSL_GUARDED_BY(reading_) = nullptr;  // Pinned.

  mutable absl::Mutex mutex_;
  absl::btree_map<CUdeviceptr, Span> regions_ ABSL_GUARDED_BY(mutex_);
  KnownByStart tensors_ ABSL_GUARDED_BY(mutex_);
  KnownByStart guesses_ ABSL_GUARDED_BY(mutex_);  // For addresses in no known tensor.
  absl::flat_hash_map<KernelKey, int> clean_searches_ ABSL_GUARDED_BY(mutex_);  // Or -1 for good.
  bool has_tensors_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace forefetch::pinned
