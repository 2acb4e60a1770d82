#include "shim/memory/host_buffers.h"

#include <algorithm>

namespace forefetch {

void HostBuffers::Add(Range buffer, CUcontext context) {
  if (buffer.size == 0) return;
  const absl::MutexLock lock(&mutex_);
  buffers_[buffer.address] = {buffer, context};
  lowest_ = std::min<CUdeviceptr>(lowest_.load(), buffer.address);
  highest_ = std::max<CUdeviceptr>(highest_.load(), buffer.end());
}

void HostBuffers::Remove(CUdeviceptr start) {
  const absl::MutexLock lock(&mutex_);
  buffers_.erase(start);
}

void HostBuffers::RemoveAll(CUcontext context) {
  const absl::MutexLock lock(&mutex_);
  absl::erase_if(buffers_, [&](const auto& entry) { return entry.second.context == context; });
}

void HostBuffers::Read(CUdeviceptr address, absl::FunctionRef<void(Range)> visit) const {
  const absl::ReaderMutexLock lock(&mutex_);
  const auto after = buffers_.upper_bound(address);
  if (after == buffers_.begin()) return;
  if (const Range range = std::prev(after)->second.range; range.Holds(address)) visit(range);
}

}  // namespace forefetch
