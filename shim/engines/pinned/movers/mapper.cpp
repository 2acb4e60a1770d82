#include "shim/engines/pinned/movers/mapper.h"

#include "shim/cuda/unlocked.h"
#include "shim/engines/traffic.h"

namespace forefetch::pinned {

std::optional<Backing> Mapper::Take(Tier tier, Bytes size, Purpose purpose) const {
  table_.mutex.AssertHeld();
  ChunkStore& store = tiers_[tier];
  while (true) {
    // Before letting go of the lock, so that no other thread takes the room that the caller saw.
    if (!store.Reserve(size)) return std::nullopt;
    auto chunks = WhileUnlocked(table_.mutex, [&] { return store.TakeReserved(size, purpose); });
    if (chunks || tier == Tier::kCard) return chunks;
    const Segment* spare = nullptr;
    const bool found = table_.Any([&](const Segment& segment) {
      spare = &segment;
      return segment.state == State::kResident && !segment.contents.copy.empty();
    });
    if (!found) return std::nullopt;
    DropSpareCopy(*spare);
  }
}

CUresult Mapper::Back(const Claim& claim, Tier tier) const {
  std::optional<Backing> chunks = Take(tier, claim.segment().size());
  if (!chunks) return CUDA_ERROR_OUT_OF_MEMORY;
  const CUresult result = MapTo(claim, *chunks);
  if (result != CUDA_SUCCESS) tiers_.Give(*chunks);
  return result;
}

CUresult Mapper::BackAnywhere(const Claim& claim, Tier preferred) const {
  if (Back(claim, preferred) == CUDA_SUCCESS) return CUDA_SUCCESS;
  return Back(claim, preferred == Tier::kCard ? Tier::kHost : Tier::kCard);
}

CUresult Mapper::MakeMappable(const Claim& claim) const {
  table_.mutex.AssertHeld();
  Backing& copy = claim.contents().copy;
  Bytes relayed = 0;
  for (const Chunk& chunk : copy) relayed += chunk.registered ? chunk.size : 0;
  if (relayed == 0) return CUDA_SUCCESS;
  const std::uint64_t began_ns = tracer::Now();
  const CUresult result =
      WhileUnlocked(table_.mutex, [&] { return tiers_.host.MakeMappable(copy); });
  if (result != CUDA_SUCCESS) return result;
  const tracer::Place place = claim.segment().place;
  for (const auto direction : {tracer::Direction::kToGpu, tracer::Direction::kToHost}) {
    ReportMove({began_ns, 0, tiers_.device(), place.allocation, place.offset, relayed, direction,
                tracer::MoveCause::kPlacement});
  }
  return CUDA_SUCCESS;
}

CUresult Mapper::MapFar(const Claim& claim) const {
  const CUresult result = MakeMappable(claim);
  return result == CUDA_SUCCESS ? MapTo(claim, claim.contents().copy) : result;
}

void Mapper::UnmapFar(const Claim& claim) const {
  table_.mutex.AssertHeld();
  Contents& contents = claim.contents();
  const auto unmap = [&] { return Unmap(claim.segment().range.address, contents.backing); };
  if (WhileUnlocked(table_.mutex, unmap) == CUDA_SUCCESS)
    contents = {.copy = std::move(contents.backing)};
}

CUresult Mapper::MapTo(const Claim& claim, Backing& chunks) const {
  table_.mutex.AssertHeld();
  const CUresult result = WhileUnlocked(
      table_.mutex, [&] { return Map(claim.segment().range.address, chunks, tiers_.accessors()); });
  if (result == CUDA_SUCCESS) claim.contents() = {.backing = std::move(chunks), .mapped = true};
  return result;
}

CUresult Mapper::MapInPlace(const Segment& segment) const {
  table_.mutex.AssertHeld();
  table_.CancelFetch(segment);
  const bool empty = segment.state == State::kEmpty;
  const Claim claim(table_, segment);
  return empty ? BackAnywhere(claim, Tier::kCard) : MapFar(claim);
}

void Mapper::DropCopy(const Claim& claim) const {
  tiers_.Give(claim.contents().copy);
  claim.contents().copy_digest.reset();
  claim.contents().copied_early = false;
}

void Mapper::DropSpareCopy(const Segment& segment) const {
  table_.mutex.AssertHeld();
  Backing copy = table_.TakeSpareCopy(segment);
  tiers_.Give(copy);
}

bool Mapper::Discard(const Claim& claim) const {
  table_.mutex.AssertHeld();
  const Segment& segment = claim.segment();
  Contents& contents = claim.contents();
  if (contents.mapped) {
    const auto unmap = [&] { return Unmap(segment.range.address, contents.backing); };
    if (WhileUnlocked(table_.mutex, unmap) != CUDA_SUCCESS) return false;
    contents.mapped = false;
  }
  Destroy(claim);
  ReportDiscard(tiers_.device(), segment.place, segment.size());
  return true;
}

void Mapper::Destroy(const Claim& claim) const {
  Contents& contents = claim.contents();
  if (contents.mapped) Unmap(claim.segment().range.address, contents.backing);
  tiers_.Give(contents.backing);
  tiers_.Give(contents.copy);
  contents = {};
}

}  // namespace forefetch::pinned
