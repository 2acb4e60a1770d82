#include "tracer/record/address_map.h"

#include <iterator>

namespace forefetch::tracer {
namespace {

bool Holds(const Allocation& allocation, std::uint64_t address) {
  return address - allocation.address < allocation.size;
}

}  // namespace

bool AddressMap::Add(const Allocation& allocation) {
  if (!addresses_.try_emplace(allocation.id, allocation.address).second) return false;
  live_.insert_or_assign(allocation.address, allocation);
  return true;
}

void AddressMap::Remove(const Free& free) {
  const auto address = addresses_.extract(free.id);
  if (address.empty()) return;
  const auto live = live_.find(address.mapped());
  if (live == live_.end() || live->second.id != free.id) return;
  freed_.push_front(live->second);
  if (freed_.size() > kFreesKept) freed_.pop_back();
  live_.erase(live);
}

Place AddressMap::Find(std::uint64_t address, std::uint64_t time_ns) const {
  const Allocation* owner = nullptr;
  if (const auto next = live_.upper_bound(address); next != live_.begin()) {
    if (const Allocation& live = std::prev(next)->second; Holds(live, address)) owner = &live;
  }
  // Walk back through the address's owners until one is old enough. A stream-ordered free comes
  // before the kernels that precede it have run, so only the start of a lifetime is compared.
  for (const Allocation& freed : freed_) {
    if (owner != nullptr && owner->time_ns <= time_ns) break;
    if (Holds(freed, address)) owner = &freed;
  }
  return owner == nullptr ? Place{} : Place{owner->id, address - owner->address};
}

}  // namespace forefetch::tracer
