// How the pinned engine takes up a plan, follows its hints and lays it down.
#include "shim/engines/pinned/pinned_engine.h"

#include <algorithm>

#include "base/counters.h"
#include "base/log.h"
#include "shim/cuda/unlocked.h"
#include "tracer/record/recorder.h"

namespace forefetch::pinned {
namespace {

std::vector<UnitId> UnitsOf(const Residency& shared) {
  std::vector<UnitId> units;
  units.reserve(shared.blocks.size());
  for (const auto& [unit, block] : shared.blocks) units.push_back(unit);
  return units;
}

bool BelongsFar(const Block& block) {
  return block.placement.value_or(Placement::kFar) == Placement::kFar;
}

}  // namespace

void ExplainIllegalAddress() {
  FOREFETCH_WARN_ONCE(
      "a kernel used an illegal address while data was being streamed. If the program builds "
      "pointer tables on the GPU and follows them later, run it with --no-stream");
}

PinnedEngine::PinnedEngine(const EngineSetup& setup, HostLedger& ledger, const Options& options)
    : fixed_placement_(options.far_only),
      ledger_(ledger),
      shared_(setup, ledger),
      streaming_forbidden_(options.far_only || options.no_stream) {
  const absl::MutexLock lock(&shared_.mutex);
  UpdateLimit();
}

PinnedEngine::~PinnedEngine() {
  Stop();
  const absl::MutexLock lock(&shared_.mutex);
  for (const auto& [unit, block] : shared_.blocks) Destroy(*block);
  ProcessCounters().device_bytes -= plain_bytes_;  // Their context frees them.
}

void PinnedEngine::Stop() {
  {
    const absl::MutexLock lock(&shared_.mutex);
    streaming_forbidden_ = true;
    shared_.streaming = false;
    shared_.CancelRequests();
  }
  if (fetcher_) fetcher_->Stop();
  if (!evictor_) return;
  evictor_->Stop();
  if (Cuda().StreamQuery(evictor_->stream()) == CUDA_ERROR_ILLEGAL_ADDRESS) ExplainIllegalAddress();
}

bool PinnedEngine::Plannable(UnitId unit) const {
  if (!shared_.any_stays_mapped) return true;
  const absl::MutexLock lock(&shared_.mutex);
  const Block* block = shared_.Find(unit);
  return block != nullptr && block->streamable();
}

Costs PinnedEngine::MoveCosts() const {
  const absl::MutexLock lock(&shared_.mutex);
  return shared_.costs;
}

FarTimes PinnedEngine::MeasuredFarTimes() const {
  const absl::MutexLock lock(&shared_.mutex);
  return probe_.Estimates(shared_.costs.link_bytes_per_ns);
}

absl::flat_hash_set<UnitId> PinnedEngine::FarUnits() const {
  const absl::MutexLock lock(&shared_.mutex);
  absl::flat_hash_set<UnitId> units;
  for (const auto& [unit, block] : shared_.blocks) {
    if (block->state == State::kFar) units.insert(unit);
  }
  return units;
}

void PinnedEngine::Arrange(const Plan& plan) {
  const absl::MutexLock lock(&shared_.mutex);
  if (streaming_forbidden_) return;
  planned_.clear();
  for (const Plan::Unit& unit : plan.units) planned_[unit.id] = unit;
  for (const auto& [unit, block] : shared_.blocks) {
    const auto it = planned_.find(unit);
    block->placement.reset();
    if (it == planned_.end()) continue;
    block->placement = it->second.placement;
    if (block->placement == Placement::kFar && tracer::Recording()) {
      tracer::Record(tracer::FarCost{block->id, static_cast<std::uint64_t>(it->second.far_ns)});
    }
  }
  shared_.CancelRequests();
  // The next launch does the work, since a hint may not wait. Until then the hints only queue.
  if (std::exchange(pending_, Pending::kArrange) == Pending::kNothing) ++shared_.holds;
}

void PinnedEngine::StandDown() {
  const absl::MutexLock lock(&shared_.mutex);
  planned_.clear();
  for (const auto& [unit, block] : shared_.blocks) block->placement.reset();
  shared_.CancelRequests();
  if (std::exchange(pending_, Pending::kStandDown) == Pending::kNothing) ++shared_.holds;
}

void PinnedEngine::Bring(UnitId unit, Tick due) {
  const absl::MutexLock lock(&shared_.mutex);
  Block* block = shared_.Find(unit);
  if (block == nullptr || !block->streamable() || !block->placement) return;
  block->outlook.Expect(due);
  // A launch that waits for it has already put it first in line.
  if (block->waiters > 0 && block->fetch_due) return;
  if (block->state != State::kResident || block->evicting) shared_.RequestFetch(*block, due);
}

void PinnedEngine::Evict(UnitId unit, Tick due) {
  const absl::MutexLock lock(&shared_.mutex);
  Block* block = shared_.Find(unit);
  if (block == nullptr || !block->streamable() || !block->placement) return;
  block->outlook.Expect(due);
  // Another thread's launch awaits it, and the fetcher would await this eviction.
  if (block->waiters > 0) return;
  shared_.CancelFetch(*block);
  if (block->state != State::kAway) shared_.RequestEviction(*block);
}

void PinnedEngine::ApplyPending() {
  if (pending_ == Pending::kNothing || shared_.capturing) return;
  // A warm start's plan comes before the first kernel, and must wait for it.
  if (pending_ == Pending::kArrange && !launches_seen_) return;
  const bool arrange = std::exchange(pending_, Pending::kNothing) == Pending::kArrange;
  if (!arrange || !ApplyArrangement()) {
    // The pilot answers misses by arranging again.
    if (arrange) missed_ += kGranule;
    shared_.streaming = false;
    shared_.CancelRequests();
    MapEverything();
  }
  shared_.ReleaseHold();
}

bool PinnedEngine::StartMovers() {
  if (!fetcher_) {
    fetcher_ = std::make_unique<Fetcher>(shared_);
    evictor_ = std::make_unique<Evictor>(shared_);
    streaming_forbidden_ = !fetcher_->Start("ff-fetch") || !evictor_->Start("ff-evict");
  }
  return !streaming_forbidden_;
}

bool PinnedEngine::ApplyArrangement() {
  const auto misplaced = [](const auto& entry) {
    const Block& block = *entry.second;
    return block.streamable() && BelongsFar(block) != (block.state == State::kFar);
  };
  if (shared_.streaming && std::ranges::none_of(shared_.blocks, misplaced)) return true;

  // The drain also covers the launches made before streams were tracked.
  const Placer::Drain drain(placer_);
  if (!drain || streaming_forbidden_ || !StartMovers()) return false;
  for (const UnitId unit : UnitsOf(shared_)) {
    Block* block = shared_.Find(unit);
    if (block == nullptr || !block->streamable() || block->pins > 0) continue;
    if (BelongsFar(*block)) {
      if (block->state == State::kAway)
        shared_.MapFar(*block);
      else if (block->waiters == 0)
        placer_.Shift(drain, *block, 0);
    } else if (block->state == State::kFar && shared_.PastGrace(*block) &&
               Unmap(block->address, block->backing) == CUDA_SUCCESS) {
      block->copy = std::exchange(block->backing, {});
      block->mentions.Clear();
      shared_.SetState(*block, State::kAway);
    } else if (block->state == State::kResident && block->placement == Placement::kResident) {
      shared_.DropCopy(*block);
    }
  }
  shared_.streaming = !streaming_forbidden_;
  return shared_.streaming;
}

void PinnedEngine::MapEverything() {
  while (shared_.in_flight > 0) shared_.moved.Wait(&shared_.mutex);
  for (const UnitId unit : UnitsOf(shared_)) {
    Block* block = shared_.Find(unit);
    if (block != nullptr && block->state == State::kAway) shared_.MapFar(*block);
  }
}

}  // namespace forefetch::pinned
