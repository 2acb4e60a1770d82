#include "shim/engines/pinned/tiers/tiers.h"

#include <algorithm>

#include "tracer/record/recorder.h"

namespace forefetch::pinned {
namespace {

constexpr Bytes kSmallestTimedTransfer = MiB(8);
constexpr double kDirtyShareMemory = 0.02;

}  // namespace

void Tiers::Give(Backing& chunks) {
  const Backing given = std::exchange(chunks, {});
  if (!given.empty()) (given.front().on_host ? host : card).Give(given);
}

std::vector<CUdevice> Tiers::accessors() const {
  const absl::MutexLock lock(&mutex_);
  return accessors_;
}

bool Tiers::AddAccessor(CUdevice peer) {
  const absl::MutexLock lock(&mutex_);
  if (std::ranges::count(accessors_, peer) > 0) return false;
  accessors_.push_back(peer);
  return true;
}

Costs Tiers::costs() const {
  const absl::MutexLock lock(&mutex_);
  return costs_;
}

void Tiers::NoteTransfer(Bytes bytes, const Event& start, const Event& end) {
  const double ns = bytes >= kSmallestTimedTransfer ? end.NsSince(start).value_or(0) : 0;
  if (ns <= 0) return;
  // Whatever else uses the link only slows a transfer, so the best rate seen is the link's.
  const double rate = static_cast<double>(bytes) / ns;
  const absl::MutexLock lock(&mutex_);
  if (std::exchange(link_measured_, true) && rate <= costs_.link_bytes_per_ns) return;
  costs_.link_bytes_per_ns = rate;
  const auto per_second = static_cast<std::uint64_t>(rate * 1e9);
  if (tracer::Recording()) tracer::Record(tracer::Link{device_, per_second});
}

void Tiers::NoteDeparture(bool dirty) {
  const absl::MutexLock lock(&mutex_);
  costs_.dirty_share += kDirtyShareMemory * ((dirty ? 1 : 0) - costs_.dirty_share);
}

}  // namespace forefetch::pinned
