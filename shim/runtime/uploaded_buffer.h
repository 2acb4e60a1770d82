// A region that is too large to stream whole, and was filled by uploads, as llama.cpp's weights
// are. It streams while its launches are understood, and is mapped whole for any other.
#pragma once

#include <memory>

#include "absl/synchronization/mutex.h"
#include "shim/memory/extent_guide.h"
#include "shim/memory/uploads.h"
#include "shim/runtime/process.h"

namespace forefetch {

class UploadedBuffer final : public ExtentGuide {
 public:
  // Call it after each copy from the host.
  static void NoteUpload(Process& process, Range destination);

  UploadedBuffer(Process& process, const RegionMap::Entry& entry)
      : process_(process), owner_(entry.owner), region_(entry.region), uploads_(region_.range()) {}

  Reach Follow(CUdeviceptr address, const Argument* argument) override;
  void NoteUpload(Range range) override;

 private:
  static constexpr std::uint64_t kLeastPatience = 16;

  void Split(Device& owner) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Join(Device& owner) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Process& process_;
  const std::weak_ptr<Device> owner_;
  const Region region_;

  absl::Mutex mutex_;
  Uploads uploads_ ABSL_GUARDED_BY(mutex_);
  bool split_ ABSL_GUARDED_BY(mutex_) = false;
  // It is split after this many pointers in a row have been understood.
  std::uint64_t patience_ ABSL_GUARDED_BY(mutex_) = kLeastPatience;
  std::uint64_t understood_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace forefetch
