#include "shim/engines/pinned/movers/fetcher.h"

#include "base/log.h"
#include "shim/cuda/unlocked.h"
#include "shim/engines/traffic.h"

namespace forefetch::pinned {
namespace {

// Enough to keep the copy engine busy while a segment is mapped. A miss waits behind all of them.
constexpr std::size_t kMostInFlight = 4;

}  // namespace

Mover::Outcome Fetcher::Begin() {
  const Segment* segment = transfers_.size() < kMostInFlight ? table.NextFetch() : nullptr;
  if (segment == nullptr || tiers.card.room() < segment->size() + table.earmarked())
    return Outcome::kIdle;

  const bool worthless = table.MayDiscard(*segment) && segment->vitals.Cold(table.now());
  const tracer::MoveCause cause =
      segment->missed ? tracer::MoveCause::kMiss : tracer::MoveCause::kPlan;
  const Tick due = *segment->fetch_due;
  table.CancelFetch(*segment);
  Claim claim(table, *segment, SegmentTable::Errand::kArrival);
  if (worthless) mapper.Discard(claim);
  if (claim.contents().copy.empty()) {
    if (mapper.BackAnywhere(claim, Tier::kCard) != CUDA_SUCCESS) table.Ground(*segment);
    return Outcome::kProgressed;
  }

  Transfer& transfer = transfers_.emplace_back(Transfer{std::move(claim), cause, tracer::Now()});
  Contents& contents = transfer.claim.contents();
  contents.backing = mapper.Take(Tier::kCard, segment->size()).value_or(Backing());
  if (!contents.backing.empty()) {
    const Unlocked unlocked(table.mutex);
    transfer.start = Event::Record(stream(), Event::Timing::kOn);
    const CUresult result = CopyChunks(contents.backing, contents.copy, stream());
    transfer.end = Event::Record(stream(), Event::Timing::kOn);
    if (result == CUDA_SUCCESS) return Outcome::kProgressed;
  }
  Claim failed = std::move(transfer.claim);
  transfers_.pop_back();
  if (failed.contents().backing.empty() && tiers.card.room() < segment->size()) {
    table.RequestFetch(*segment, due);  // The limit has just been lowered.
  } else {
    ReadFarInstead(std::move(failed));
  }
  return Outcome::kProgressed;
}

Mover::Outcome Fetcher::Advance() {
  if (transfers_.empty()) return Outcome::kIdle;
  const Segment& segment = transfers_.front().claim.segment();
  Contents& contents = transfers_.front().claim.contents();
  {
    const Unlocked unlocked(table.mutex);
    const Event::Progress progress = transfers_.front().end.Query();
    if (progress == Event::Progress::kPending) return Outcome::kAwaitsGpu;
    contents.mapped =
        progress == Event::Progress::kDone &&
        Map(segment.range.address, contents.backing, tiers.accessors()) == CUDA_SUCCESS;
  }
  Transfer transfer = std::move(transfers_.front());
  transfers_.pop_front();
  if (!contents.mapped) {
    ReadFarInstead(std::move(transfer.claim));
    return Outcome::kProgressed;
  }
  ReportMove({transfer.began_ns, 0, tiers.device(), segment.place.allocation, segment.place.offset,
              segment.size(), tracer::Direction::kToGpu, transfer.cause});
  tiers.NoteTransfer(segment.size(), transfer.start, transfer.end);
  if (segment.placement == Placement::kResident) mapper.DropCopy(transfer.claim);
  return Outcome::kProgressed;
}

void Fetcher::Abandon() {
  while (!transfers_.empty()) {
    Claim claim = std::move(transfers_.front().claim);
    transfers_.pop_front();
    ReadFarInstead(std::move(claim));
  }
}

void Fetcher::ReadFarInstead(Claim claim) {
  FOREFETCH_WARN_ONCE("could not bring data to the GPU; it will be read from host memory");
  {
    const Unlocked unlocked(table.mutex);
    Cuda().StreamSynchronize(stream());
    tiers.Give(claim.contents().backing);
  }
  // Otherwise a launch would ask for it for ever, instead of getting the driver's error.
  if (mapper.MapFar(claim) != CUDA_SUCCESS) table.Ground(claim.segment());
}

}  // namespace forefetch::pinned
