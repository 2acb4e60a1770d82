// What is known of each kernel, and which allocations a launch's arguments name.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "shim/runtime/allocation_table.h"
#include "shim/runtime/runtime.h"

namespace forefetch {

// An allocation that a call names.
struct Mention {
  AllocationTable::Entry entry;
  Bytes offset = 0;
  Bytes length = 0;  // 0 when only the start is known.
  bool doubtful = false;
};
using MentionList = absl::InlinedVector<Mention, 8>;

struct Kernel {
  struct Parameter {
    std::size_t offset;
    std::size_t size;
  };

  tracer::KernelId id = tracer::kNoKernel;
  KernelKey key{};
  std::string name;
  bool layout_known = false;
  std::vector<Parameter> parameters;
  // For each 8-byte word of the arguments: whether it has been caught holding half a pointer.
  mutable std::vector<std::atomic<bool>> suspect;
};

// Thread-safe.
class KernelTable {
 public:
  std::shared_ptr<const Kernel> Find(CUfunction function) ABSL_LOCKS_EXCLUDED(mutex_);
  void ForgetHandles() ABSL_LOCKS_EXCLUDED(mutex_);
  // Gives a recording that has just started the names so far.
  void Announce() const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<CUfunction, std::shared_ptr<const Kernel>> by_handle_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, tracer::KernelId> ids_ ABSL_GUARDED_BY(mutex_);
};

// Arguments are read, never rewritten: a word that looks like a pointer may be anything. Returns
// false if they cannot be read at all.
bool ScanArguments(const Kernel& kernel, const runtime::Launch& launch,
                   const AllocationTable& table, MentionList& mentions);

}  // namespace forefetch
