#include "shim/engines/pinned/tiers/staging.h"

#include <algorithm>

#include "shim/engines/pinned/tiers/mapping.h"

namespace forefetch::pinned {

void Staging::Free(const Backing& chunks) {
  for (const Chunk& chunk : chunks) {
    for (Bytes offset = 0; offset < chunk.size; offset += kGranule)
      free_.insert(chunk.alias + offset);
  }
  room_ = free_.size() * kGranule;
}

void Staging::Add(const Backing& chunks) {
  const absl::MutexLock lock(&mutex_);
  chunks_.insert(chunks_.end(), chunks.begin(), chunks.end());
  size_ = SizeOf(chunks_);
  Free(chunks);
}

void Staging::Close() {
  const absl::MutexLock lock(&mutex_);
  if (room_ < size_) return;
  card_.Give(std::exchange(chunks_, {}));
  free_.clear();
  size_ = room_ = 0;
}

std::optional<Backing> Staging::Lend(Bytes size) {
  const absl::MutexLock lock(&mutex_);
  if (size > room_) return std::nullopt;
  Backing runs;
  for (Bytes lent = 0; lent < size; lent += kGranule) {
    const CUdeviceptr page = free_.extract(free_.begin()).value();
    // A copy keeps within one mapping.
    if (runs.empty() || runs.back().alias + runs.back().size != page ||
        std::ranges::count(chunks_, page, &Chunk::alias) > 0) {
      runs.push_back({0, page, 0, false});
    }
    runs.back().size += kGranule;
  }
  room_ = free_.size() * kGranule;
  return runs;
}

void Staging::TakeBack(Backing& pages) {
  if (pages.empty()) return;
  const absl::MutexLock lock(&mutex_);
  Free(std::exchange(pages, {}));
}

}  // namespace forefetch::pinned
