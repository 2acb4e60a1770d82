#include "shim/engines/pinned/residency.h"

#include <algorithm>

#include "base/counters.h"
#include "shim/cuda/unlocked.h"
#include "tracer/record/recorder.h"

namespace forefetch::pinned {
namespace {

// A stream that has gone quiet never launches its grace. This many launches elsewhere do instead.
constexpr Tick kQuietGrace = 64;
constexpr Bytes kSmallestTimedTransfer = MiB(8);

}  // namespace

Residency::Residency(const EngineSetup& engine_setup, HostLedger& ledger)
    : setup(engine_setup),
      device_store(setup.device, nullptr),
      host_store(setup.device, &ledger),
      accessors{setup.device} {}

Block* Residency::Find(UnitId unit) const {
  const auto it = blocks.find(unit);
  return it == blocks.end() ? nullptr : it->second.get();
}

void Residency::SetState(Block& block, State state) {
  Counter& far_bytes = ProcessCounters().far_bytes;
  if (block.state == State::kFar) far_bytes -= block.size - block.on_device;
  block.state = state;
  if (state != State::kMoving) {
    block.on_device = 0;
    for (const Chunk& chunk : block.backing) block.on_device += chunk.on_host ? 0 : chunk.size;
    ++moves_done;
    moved.SignalAll();
    requested.SignalAll();
  }
  if (state == State::kFar) far_bytes += block.size - block.on_device;
}

void Residency::KeepMapped(Block& block) {
  block.stays_mapped = true;
  any_stays_mapped = true;
  CancelEviction(block);
  CancelFetch(block);
}

void Residency::ReleaseHold() {
  --holds;
  requested.SignalAll();
  moved.SignalAll();
}

bool Residency::PastGrace(const Block& block) const {
  return block.mentions.Behind(costs.grace) || now - block.outlook.last_use() >= kQuietGrace;
}

Block* Residency::Victim(absl::FunctionRef<bool(const Block&)> eligible, bool prefer_large) const {
  Block* victim = nullptr;
  std::pair<double, tracer::AllocationId> best;
  for (const auto& [unit, block] : blocks) {
    const bool mapped = block->state == State::kResident || block->state == State::kFar;
    if (!mapped || block->on_device == 0 || block->in_use() || block->anchored || !eligible(*block))
      continue;
    const std::pair rank(static_cast<double>(block->outlook.Distance(now) + 1) *
                             (prefer_large ? static_cast<double>(block->on_device) : 1),
                         ~block->id);
    if (victim != nullptr && rank <= best) continue;
    victim = block.get();
    best = rank;
  }
  return victim;
}

void Residency::RequestEviction(Block& block) {
  if (!std::exchange(block.evicting, true)) in_grace.push_back(&block);
}

void Residency::CancelEviction(Block& block) {
  if (!std::exchange(block.evicting, false)) return;
  if (std::exchange(block.fences, std::nullopt)) {
    std::erase(fenced, &block);
    moved.SignalAll();  // A waiting launch may have counted on the room.
  } else {
    std::erase(in_grace, &block);
  }
  requested.SignalAll();
}

void Residency::FenceEvictions() {
  if (!may_stream()) return;
  std::erase_if(in_grace, [&](Block* block) {
    if (block->state == State::kMoving || block->in_use() || !PastGrace(*block)) return false;
    if (block->state == State::kResident) {
      block->fences = block->mentions.Mark();
      fenced.push_back(block);
    } else {
      block->evicting = false;
    }
    requested.SignalAll();
    return true;
  });
}

void Residency::RequestFetch(Block& block, Tick due) {
  CancelFetch(block);
  block.fetch_due = due;
  fetches.emplace(due, &block);
  requested.SignalAll();
}

void Residency::CancelFetch(Block& block) {
  if (block.fetch_due) fetches.erase({*block.fetch_due, &block});
  block.fetch_due.reset();
}

void Residency::CancelRequests() {
  for (const auto& [unit, block] : blocks) {
    block->evicting = false;
    block->fences.reset();
    block->fetch_due.reset();
  }
  in_grace.clear();
  fenced.clear();
  fetches.clear();
  moved.SignalAll();
}

bool Residency::FetchCanProgress() const {
  if (arriving > 0) return true;
  const Block* next = fetches.empty() ? nullptr : fetches.begin()->second;
  return next != nullptr && next->state == State::kAway && !next->evicting &&
         next->size <= device_store.room();
}

CUresult Residency::MapFar(Block& block) {
  CancelFetch(block);
  SetState(block, State::kMoving);
  const std::vector<CUdevice> devices = accessors;
  CUresult result = CUDA_SUCCESS;
  {
    const Unlocked unlocked(mutex);
    result = Map(block.address, block.copy, devices);
  }
  if (result == CUDA_SUCCESS) {
    block.backing = std::exchange(block.copy, {});
    block.copy_digest.reset();
  }
  SetState(block, result == CUDA_SUCCESS ? State::kFar : State::kAway);
  return result;
}

void Residency::DropCopy(Block& block) {
  host_store.Give(std::exchange(block.copy, {}));
  block.copy_digest.reset();
}

std::optional<Backing> Residency::TakeHost(std::span<const Bytes> sizes) {
  while (true) {
    {
      const Unlocked unlocked(mutex);
      if (std::optional<Backing> chunks = host_store.Take(sizes)) return chunks;
    }
    const auto spare = std::ranges::find_if(blocks, [](const auto& entry) {
      return entry.second->state == State::kResident && !entry.second->copy.empty();
    });
    if (spare == blocks.end()) return std::nullopt;
    DropCopy(*spare->second);
  }
}

void Residency::NoteTransfer(Bytes bytes, const Event& start, const Event& end) {
  const double ns = bytes >= kSmallestTimedTransfer ? end.NsSince(start).value_or(0) : 0;
  if (ns <= 0) return;
  // Whatever else uses the link only slows a transfer, so the best rate seen is the link's.
  const double rate = static_cast<double>(bytes) / ns;
  if (std::exchange(link_measured, true) && rate <= costs.link_bytes_per_ns) return;
  costs.link_bytes_per_ns = rate;
  const auto per_second = static_cast<std::uint64_t>(rate * 1e9);
  if (tracer::Recording()) tracer::Record(tracer::Link{setup.device, per_second});
}

}  // namespace forefetch::pinned
