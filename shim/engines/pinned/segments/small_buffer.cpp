#include "shim/engines/pinned/segments/small_buffer.h"

#include <algorithm>

namespace forefetch::pinned {

void Witnesses::Add(const std::shared_ptr<SmallBuffer>& buffer, Range extent, Tick tick,
                    KernelKey kernel) {
  if (empty()) reach_ = extent;
  const auto from = std::min(reach_.address, extent.address);
  reach_ = {from, std::max(reach_.end(), extent.end()) - from};
  buffers_.push_back({buffer, tick, kernel});
  if (buffers_.size() > (2 * pruned_to_) + 8) Prune();
}

void Witnesses::Prune() {
  std::erase_if(buffers_, [](const Witness& each) { return each.buffer->freed.load(); });
  std::ranges::sort(buffers_, {},
                    [](const Witness& each) { return std::pair(each.buffer.get(), -each.tick); });
  buffers_.erase(std::ranges::unique(buffers_, {}, &Witness::buffer).begin(), buffers_.end());
  pruned_to_ = buffers_.size();
}

void Witnesses::Fence(Tick tick) {
  Prune();
  fenced_at_ = tick;
}

void Witnesses::DropClean() {
  std::erase_if(buffers_, [](const Witness& each) {
    return !each.buffer->shared && each.tick < each.buffer->clean_before;
  });
}

void Witnesses::NoteClean() const {
  for (const Witness& each : buffers_)
    each.buffer->clean_before = std::max(each.buffer->clean_before, fenced_at_);
}

std::vector<KernelKey> Witnesses::Kernels() const {
  std::vector<KernelKey> kernels(buffers_.size());
  std::ranges::transform(buffers_, kernels.begin(), &Witness::kernel);
  std::ranges::sort(kernels);
  kernels.erase(std::ranges::unique(kernels).begin(), kernels.end());
  return kernels;
}

std::vector<Range> Witnesses::Ranges() const {
  std::vector<Range> ranges;
  ranges.reserve(buffers_.size());
  for (const Witness& each : buffers_) ranges.push_back(each.buffer->range);
  return ranges;
}

}  // namespace forefetch::pinned
