#include "shim/memory/reuse_cache.h"

#include <algorithm>
#include <bit>

namespace forefetch {
namespace {

constexpr Bytes kSmallestClass = 512;
constexpr Bytes kPage = MiB(2);
// A class earns a fence once it holds this much, or this many.
constexpr Bytes kBytesWorthAFence = MiB(64);
constexpr std::size_t kRangesWorthAFence = 64;

}  // namespace

Bytes ReuseCache::SizeClass(Bytes size) {
  return size <= kPage ? std::bit_ceil(std::max(size, kSmallestClass)) : RoundUp(size, kPage);
}

void ReuseCache::Put(Range range, CUstream ordered_in) {
  // This handle means another stream in each thread.
  if (ordered_in == CU_STREAM_PER_THREAD) ordered_in = nullptr;
  classes_[range.size].push_back({range.address, ordered_in, freed_++});
  bytes_ += range.size;
}

bool ReuseCache::WaitForFence(CUstream stream, std::uint64_t number) {
  if (stream == last_waiter_ && stream != CU_STREAM_PER_THREAD && number < last_waiter_fenced_) {
    return true;
  }
  if (fence_.HoldBack(stream) != CUDA_SUCCESS) {
    fenced_ = 0;  // The fence may be what failed, so the next request records another.
    return false;
  }
  last_waiter_ = stream;
  last_waiter_fenced_ = fenced_;
  return true;
}

std::optional<Range> ReuseCache::Take(Bytes size_class, CUstream stream, bool insist,
                                      RecordFence record) {
  const auto found = classes_.lower_bound(size_class);
  if (found == classes_.end() || found->first > size_class + (size_class / 8)) return std::nullopt;
  const Bytes size = found->first;
  std::deque<Entry>& entries = found->second;

  Range range{0, size};
  if (entries.back().ordered_in == stream) {
    range.address = entries.back().address;
    entries.pop_back();
  } else {
    if (entries.front().number >= fenced_) {
      if (!insist && entries.size() < kRangesWorthAFence &&
          entries.size() * size < kBytesWorthAFence) {
        return std::nullopt;
      }
      const std::optional<Event> fence = record();
      if (!fence) return std::nullopt;
      fence_ = *fence;
      fenced_ = freed_;
    }
    if (!WaitForFence(stream, entries.front().number)) return std::nullopt;
    range.address = entries.front().address;
    entries.pop_front();
  }
  if (entries.empty()) classes_.erase(found);
  bytes_ -= size;
  return range;
}

void ReuseCache::ForgetStream(CUstream stream) {
  if (last_waiter_ == stream) last_waiter_ = nullptr;
  for (auto& [size, entries] : classes_) {
    for (Entry& entry : entries) {
      if (entry.ordered_in == stream) entry.ordered_in = nullptr;
    }
  }
}

std::vector<Range> ReuseCache::Shed(Bytes keep) {
  std::vector<Range> shed;
  while (bytes_ > keep) {
    const auto oldest = std::ranges::min_element(
        classes_, {}, [](const auto& entry) { return entry.second.front().number; });
    shed.push_back({oldest->second.front().address, oldest->first});
    bytes_ -= oldest->first;
    oldest->second.pop_front();
    if (oldest->second.empty()) classes_.erase(oldest);
  }
  return shed;
}

}  // namespace forefetch
