#include "shim/engines/managed/fault_feed.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"

namespace forefetch::managed {
namespace {

constexpr std::size_t kLaunchesKept = std::size_t{1} << 19;
constexpr std::size_t kAccessesKept = std::size_t{1} << 20;

}  // namespace

std::vector<tracer::DemandAccess> CollectAccesses(CUdevice device) {
  struct Mailboxes {
    absl::Mutex mutex;
    absl::flat_hash_map<tracer::Processor, std::vector<tracer::DemandAccess>> of_device
        ABSL_GUARDED_BY(mutex);
  };
  static auto& boxes = *new Mailboxes;
  const absl::MutexLock lock(&boxes.mutex);
  for (const tracer::DemandAccess& access : tracer::CollectDemand()) {
    std::vector<tracer::DemandAccess>& box = boxes.of_device[access.device];
    if (access.device == device || box.size() < kAccessesKept) box.push_back(access);
  }
  return std::exchange(boxes.of_device[device], {});
}

void LaunchClock::Note(tracer::LaunchIndex index, Tick tick) {
  if (launches_.size() == kLaunchesKept) launches_.pop_front();
  auto position = launches_.end();
  while (position != launches_.begin() && (position - 1)->first > index) --position;
  launches_.emplace(position, index, tick);
}

std::optional<Tick> LaunchClock::TickOf(tracer::LaunchIndex index) const {
  const auto it = std::ranges::lower_bound(launches_, std::pair(index, Tick{0}));
  return it != launches_.end() && it->first == index ? std::optional(it->second) : std::nullopt;
}

}  // namespace forefetch::managed
