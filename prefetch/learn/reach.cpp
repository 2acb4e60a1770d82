#include "prefetch/learn/reach.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "prefetch/model/identity.h"

namespace forefetch {
namespace {

// Wraps to a huge number unless `to` is a later piece of the same allocation.
std::uint64_t Distance(UnitId from, UnitId to) {
  return static_cast<std::uint64_t>(to) - static_cast<std::uint64_t>(from);
}

// The nearest piece before the fault that its launch names.
const Use* NamedBefore(const Use& fault, std::span<const Use> history) {
  const Use* nearest = nullptr;
  std::uint64_t least = Identity::kMostPieces;
  for (const Use& use : std::ranges::equal_range(history, fault.tick, {}, &Use::tick)) {
    if (use.evidence != Evidence::kArgument || Distance(use.unit, fault.unit) >= least) continue;
    least = Distance(use.unit, fault.unit);
    nearest = &use;
  }
  return nearest;
}

}  // namespace

Bytes Reach::Learn(const Use& named, std::span<const Use> faults) {
  std::vector<Bytes>& sizes = followers_[named.unit];
  std::size_t seen = sizes.size();
  Bytes learned = 0;
  for (const Use& fault : faults) {
    const std::uint64_t distance = Distance(named.unit, fault.unit);
    // Scattered faults, as in an embedding table, say nothing about the pieces between them.
    if (distance <= sizes.size() || 2 * ++seen < distance) continue;
    learned += ((distance - sizes.size() - 1) * named.size) + fault.size;
    sizes.resize(distance, named.size);
    sizes.back() = fault.size;
  }
  return learned;
}

Bytes Reach::Absorb(std::vector<Use>& faults, std::span<const Use> history) {
  std::vector<Use> unexplained;
  Bytes learned = 0;
  for (auto first = faults.begin(); first != faults.end();) {
    const Use* named = NamedBefore(*first, history);
    const auto last = std::find_if(first, faults.end(), [&](const Use& fault) {
      return NamedBefore(fault, history) != named;
    });
    if (named != nullptr) learned += Learn(*named, {first, last});
    for (; first != last; ++first) {
      if (named == nullptr || Distance(named->unit, first->unit) > followers_[named->unit].size()) {
        unexplained.push_back(*first);
      }
    }
  }
  faults = std::move(unexplained);
  return learned;
}

void Reach::Relearn(const Cycle& cycle) {
  for (const Use& use : cycle.uses) {
    const Use* named = use.evidence == Evidence::kImplied ? NamedBefore(use, cycle.uses) : nullptr;
    if (named != nullptr) Learn(*named, {&use, 1});
  }
}

void Reach::Extend(Cycle& cycle) const {
  if (followers_.empty()) return;
  std::vector<Use> uses;
  absl::flat_hash_set<UnitId> present;
  for (auto first = cycle.uses.begin(); first != cycle.uses.end();) {
    const auto last =
        std::ranges::upper_bound(first, cycle.uses.end(), first->tick, {}, &Use::tick);
    uses.insert(uses.end(), first, last);
    present.clear();
    for (const Use& use : std::span(first, last)) {
      if (use.touches_memory()) present.insert(use.unit);
    }
    for (; first != last; ++first) {
      const auto found = followers_.find(first->unit);
      if (first->evidence != Evidence::kArgument || found == followers_.end()) continue;
      if (uses.size() > Cycle::kMostUses) break;
      auto piece = static_cast<std::uint64_t>(first->unit);
      for (const Bytes size : found->second) {
        if (!present.insert(UnitId{++piece}).second) continue;
        uses.push_back({first->tick, UnitId{piece}, size, first->kernel, Evidence::kImplied});
      }
    }
  }
  cycle.uses = std::move(uses);
}

}  // namespace forefetch
