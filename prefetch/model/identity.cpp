#include "prefetch/model/identity.h"

#include <algorithm>
#include <bit>

namespace forefetch {

KernelKey KeyOfKernel(std::string_view name) {
  std::uint64_t hash = 0;
  for (const char c : name) hash = StableMix(hash, static_cast<unsigned char>(c));
  return KernelKey{static_cast<std::uint32_t>(hash) | 1U};
}

Use Signature(Tick tick, KernelKey kernel, std::span<const Use> uses) {
  auto hash = static_cast<std::uint64_t>(kernel);
  for (const Use& use : uses) {
    if (use.evidence == Evidence::kArgument)
      hash = StableMix(hash, static_cast<std::uint64_t>(use.unit));
  }
  return {tick, UnitId{hash}, 0, kernel, Evidence::kSignature};
}

Identity Identities::Take(Bytes size) {
  Slots& slots = slots_[size];
  if (slots.vacant.empty()) return {size, slots.next++};
  return {size, slots.vacant.extract(slots.vacant.begin()).value()};
}

void Identities::Return(Identity identity) {
  Slots& slots = slots_[identity.size];
  slots.vacant.insert(identity.slot);
  if (slots.vacant.size() == slots.next) slots_.erase(identity.size);
}

Bytes Granularity::SegmentSize(Bytes size) const {
  // Mapping costs by the handle, so segments are as large as they can be. A region that takes much
  // of the card is cut finer, since streaming keeps room for a few of its segments.
  constexpr Bytes kLargestSegment = MiB(128);
  constexpr Bytes kSegmentsPerCard = 64;
  if (size > largest) return piece;
  if (size <= budget / 8) return kLargestSegment;
  const Bytes share = std::bit_floor(budget / kSegmentsPerCard);
  // From 32 MiB on, mapping a segment takes a small part of the time of its transfer.
  return std::clamp(share > MiB(32) ? share / 2 : share, kPage, kLargestSegment / 2);
}

Granularity::Piece Granularity::PieceAt(Identity identity, Bytes offset) const {
  const Bytes stride = PieceSize(identity);
  const std::uint64_t index = offset / stride;
  return {identity.Piece(index), index * stride,
          RoundUp(std::min(stride, identity.size - (index * stride)), kPage)};
}

}  // namespace forefetch
