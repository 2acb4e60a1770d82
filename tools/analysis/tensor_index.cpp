#include "tools/analysis/tensor_index.h"

#include <algorithm>
#include <bit>
#include <iterator>

namespace forefetch {
namespace {

using Life = TensorIndex::Life;

std::uint64_t EndOf(const Life& life) { return life.place.offset + life.size; }

std::uint64_t AnchorOf(const Life& life) {
  return EndOf(life) & ~(std::bit_floor(life.place.offset ^ EndOf(life)) - 1);
}

std::uint64_t LowestBit(std::uint64_t bits) { return bits & (~bits + 1); }

}  // namespace

bool TensorIndex::Add(const tracer::Tensor& tensor, bool keep) {
  const std::uint64_t end = tensor.offset + tensor.size;
  if (tensor.allocation == tracer::kNoAllocation || end <= tensor.offset) return false;
  if (!keep && !allocations_.contains(tensor.allocation)) return true;
  Allocation& home = allocations_[tensor.allocation];
  home.now_ns = std::max(home.now_ns, tensor.time_ns);

  auto old = home.latest.upper_bound(tensor.offset);
  if (old != home.latest.begin() && EndOf(*std::prev(old)->second) > tensor.offset) --old;
  for (; old != home.latest.end() && old->first < end; old = home.latest.erase(old)) {
    Life& life = *old->second;
    const bool announced_again =
        old->first == tensor.offset && life.size == tensor.size && life.freed_ns == kForever;
    if (announced_again) return false;
    life.freed_ns = std::min(life.freed_ns, home.now_ns);
    life.replaced_ns = home.now_ns;
  }
  if (!keep) return true;

  Life& life =
      lives_.emplace_back(Life{{tensor.allocation, tensor.offset}, tensor.size, home.now_ns});
  home.latest.emplace(tensor.offset, &life);
  home.by_anchor[AnchorOf(life)].push_back(&life);
  home.lowest_bits |= LowestBit(AnchorOf(life));
  return true;
}

void TensorIndex::Remove(const tracer::TensorFree& free) {
  const auto home = allocations_.find(free.allocation);
  if (home == allocations_.end()) return;
  const auto life = home->second.latest.find(free.offset);
  if (life == home->second.latest.end()) return;
  life->second->freed_ns = std::min(life->second->freed_ns, free.time_ns);
}

void TensorIndex::Remove(const tracer::Free& free) {
  const auto home = allocations_.find(free.id);
  if (home != allocations_.end()) home->second.freed_ns = free.time_ns;
}

const Life* TensorIndex::Find(tracer::Place place, std::uint64_t time_ns, Match match) const {
  const auto home = allocations_.find(place.allocation);
  return home == allocations_.end() ? nullptr : home->second.Find(place.offset, time_ns, match);
}

void TensorIndex::ForEachPart(tracer::Place place, std::uint64_t bytes, std::uint64_t time_ns,
                              Match match, absl::FunctionRef<void(const Part&)> visit) const {
  const auto found = allocations_.find(place.allocation);
  const std::uint64_t end = place.offset + bytes;
  if (found == allocations_.end() || end <= place.offset) return visit({nullptr, place, bytes});
  const Allocation& home = found->second;

  std::uint64_t next = place.offset;
  const auto advance = [&](const Life* tensor, std::uint64_t to) {
    if (to <= next) return;
    visit({tensor, {place.allocation, next}, to - next});
    next = to;
  };
  const auto pass = [&](const Life* tensor) {
    if (tensor == nullptr) return;
    advance(nullptr, tensor->place.offset);
    advance(tensor, std::min(EndOf(*tensor), end));
  };
  // A tensor that overlaps the range holds its first byte or its last, or is anchored inside it.
  pass(home.Find(place.offset, time_ns, match));
  for (auto anchor = home.by_anchor.upper_bound(next);
       next < end && anchor != home.by_anchor.end() && anchor->first <= end; ++anchor) {
    pass(home.At(anchor->second, time_ns, match));
  }
  if (next < end) pass(home.Find(end - 1, time_ns, match));
  advance(nullptr, end);
}

const Life* TensorIndex::Allocation::At(const Lives& lives, std::uint64_t time_ns,
                                        Match match) const {
  const auto later = std::ranges::upper_bound(lives, time_ns, {}, &Life::begin_ns);
  if (later == lives.begin()) return nullptr;
  const Life* life = *std::prev(later);
  const std::uint64_t until =
      match == Match::kLive ? std::min(life->freed_ns, freed_ns) : life->replaced_ns;
  return time_ns < until ? life : nullptr;
}

const Life* TensorIndex::Allocation::Find(std::uint64_t offset, std::uint64_t time_ns,
                                          Match match) const {
  for (std::uint64_t bits = lowest_bits; bits != 0; bits &= bits - 1) {
    const std::uint64_t bit = LowestBit(bits);
    const auto anchor = by_anchor.find(((offset + 1) & ~(bit - 1)) | bit);
    const Life* life = anchor == by_anchor.end() ? nullptr : At(anchor->second, time_ns, match);
    if (life != nullptr && offset - life->place.offset < life->size) return life;
  }
  return nullptr;
}

}  // namespace forefetch
