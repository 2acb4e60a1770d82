#include "shim/engines/pinned/movers/packer.h"

#include "base/counters.h"
#include "base/log.h"

namespace forefetch::pinned {

Bytes Packer::RoomFor(const Segment& segment) const {
  if (!stream_ || !tallies_ || segment.state != State::kResident || !segment.needs_packing())
    return 0;
  return segment.assay.packing()->footprint();
}

void Packer::Earmark(Bytes room) {
  table_.mutex.AssertHeld();
  table_.Earmark(earmarked_, table_.totals().to_pack == 0 ? 0 : std::max(room, earmarked_));
}

std::optional<Packer::Attempt> Packer::Prepare(const Claim& claim) {
  table_.mutex.AssertHeld();
  const std::optional<Packing> packing = claim.segment().assay.packing();
  if (!packing || !tiers_.AssureUnpacking(table_.totals().all)) return std::nullopt;
  std::optional<Backing> chunks = mapper_.Take(Tier::kCard, packing->footprint());
  if (!chunks) return std::nullopt;
  return Attempt{std::move(*chunks), packing->layout, next_slot_++ % Tallies::kCount};
}

void Packer::Start(Attempt& attempt, const Backing& raw) const {
  CUstream stream = stream_.get();
  if (tallies_.Clear(attempt.slot, 1, stream) == CUDA_SUCCESS &&
      tiers_.codec->Pack(PagesOf(attempt.chunks), PagesOf(raw), attempt.layout,
                         tallies_.address(attempt.slot), stream) == CUDA_SUCCESS &&
      tallies_.Fetch(attempt.slot, 1, stream) == CUDA_SUCCESS) {
    attempt.done = Event::Record(stream);
  }
}

bool Packer::Finish(const Claim& claim, Attempt& attempt, bool failed) {
  table_.mutex.AssertHeld();
  const Segment& segment = claim.segment();
  if (failed) stream_.Drain();
  const codec::Tally tally = failed ? codec::Tally() : tallies_[attempt.slot];
  const Packing packing = Packing::WithEscapes(attempt.layout, segment.size(), tally.escapes);
  const bool fits = packing.stored <= SizeOf(attempt.chunks);
  if (failed || (fits && tally.mismatches > 0)) {
    FOREFETCH_WARN_ONCE("could not pack some data, so it stays as it is");
    table_.Revise(segment, [now = table_.now()](Assay& assay) { assay.GiveUp(now); });
    tiers_.Give(attempt.chunks);
    return false;
  }
  table_.Revise(segment, [&](Assay& assay) { assay.Correct(packing, segment.size()); });
  if (!fits) {
    tiers_.Give(attempt.chunks);
    return false;
  }
  mapper_.DropCopy(claim);
  claim.contents().copy = std::exchange(attempt.chunks, {});
  claim.contents().packing = packing;
  ProcessCounters().bytes_packed += segment.size();
  return true;
}

}  // namespace forefetch::pinned
