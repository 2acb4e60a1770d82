// The managed engine's allocations, and the faults that it reports to the learner.
#include "shim/engines/managed/managed_engine.h"

#include <algorithm>

#include "base/counters.h"
#include "base/log.h"
#include "prefetch/model/engine_traits.h"
#include "shim/cuda/launch_gate.h"
#include "shim/cuda/unlocked.h"

namespace forefetch::managed {
namespace {

constexpr absl::Duration kLongestWaitForFaults = absl::Seconds(2);

void ForEachPiece(const Allocation& allocation, auto visit) {
  kManagedTraits.granularity.ForEachPiece(
      allocation.identity, 0, allocation.size(), [&](const Granularity::Piece& piece) {
        visit(piece.unit, Range{allocation.address + piece.offset, piece.size});
      });
}

}  // namespace

ManagedEngine::ManagedEngine(const EngineSetup& setup, HostLedger& ledger, Quota& host_copies,
                             const Options& options)
    : setup_(setup),
      options_(options),
      // Asked only once: later, our own pages count as used.
      allowance_(DeviceAllowance(setup, 0)),
      ledger_(ledger),
      host_copies_(host_copies),
      pool_(setup.device, options) {}

ManagedEngine::~ManagedEngine() {
  Stop();
  ledger_.Return(host_share_);
  host_copies_.Return(copies_share_);
  ProcessCounters().device_bytes -= device_share_;
}

void ManagedEngine::Stop() {
  {
    const absl::MutexLock lock(&mutex_);
    stopped_ = true;
    planned_ = false;
  }
  if (outbound_) outbound_->Stop();
  if (inbound_) inbound_->Stop();
}

ManagedEngine::Unit* ManagedEngine::Find(UnitId unit) {
  const auto it = units_.find(unit);
  return it == units_.end() ? nullptr : &it->second;
}

// Charges for host memory in advance. The driver takes it only when it evicts, and by then a
// shortage kills the process instead of failing an allocation.
bool ManagedEngine::SettleHostShare() {
  const Bytes total = unit_bytes_ + small_bytes_;
  const Bytes host_share = Minus(total + foreign_bytes_, allowance_);
  const Bytes copies_share = host_share > 0 ? total : 0;
  const Bytes more_copies = Minus(copies_share, copies_share_);
  if (!host_copies_.Take(more_copies)) return false;
  if (!ledger_.Take(Minus(host_share, host_share_))) {
    host_copies_.Return(more_copies);
    return false;
  }
  host_copies_.Return(Minus(std::exchange(copies_share_, copies_share), copies_share));
  ledger_.Return(Minus(std::exchange(host_share_, host_share), host_share));
  Counters& counters = ProcessCounters();
  counters.device_bytes -= std::exchange(device_share_, Minus(total, host_share));
  AddWithPeak(counters.device_bytes, counters.peak_device_bytes, device_share_);
  return true;
}

CUresult ManagedEngine::Allocate(Allocation& allocation) {
  const absl::MutexLock lock(&mutex_);
  const Bytes footprint = ManagedPool::Footprint(allocation.size());
  Bytes& level = kManagedTraits.granularity.Plans(footprint) ? unit_bytes_ : small_bytes_;
  level += footprint;
  const std::optional<CUdeviceptr> address =
      SettleHostShare() ? pool_.Allocate(footprint) : std::nullopt;
  if (!address) {
    level -= footprint;
    SettleHostShare();
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  allocation.address = *address;
  ForEachPiece(allocation, [&](UnitId unit, Range range) {
    units_.try_emplace(unit, Unit{range, allocation.id, Outlook(now_), Whereabouts::kUnknown});
    by_address_[range.address] = unit;
  });

  if (host_share_ > 0 && device_share_ > ledger_.left()) {
    FOREFETCH_WARN_ONCE(
        "the driver may come to hold all of the program's GPU data in host memory, which is more "
        "than the host budget; --engine pinned holds only what exceeds the card");
  }
  const bool learns = !options_.no_replay && options_.managed_policy != ManagedPolicy::kAdvice;
  if (host_share_ > 0 && learns && !std::exchange(attributing_, true)) {
    Gate().Set(LaunchGate::kPressure, true);
    const Unlocked unlocked(mutex_);
    if (const absl::Status status = tracer::SetAttribution(true); !status.ok()) {
      AddNote("planned from kernel arguments alone: " + std::string(status.message()));
    }
  }
  return CUDA_SUCCESS;
}

Bytes ManagedEngine::RoomOnCard() const {
  return Minus(allowance_, unit_bytes_ + small_bytes_ + foreign_bytes_);
}

Bytes ManagedEngine::RoomForCopies() const {
  return Minus(copies_share_ + host_copies_.left(), unit_bytes_ + small_bytes_);
}

void ManagedEngine::ExplainRefusal(Bytes request) const {
  const absl::MutexLock lock(&mutex_);
  if (ManagedPool::Footprint(request) <= std::max(RoomOnCard(), RoomForCopies())) return;
  FOREFETCH_WARN_ONCE(
      "out of memory: beyond the card, the driver may come to hold all of the program's GPU data "
      "in host memory, and that has room for %s; --engine pinned holds only what exceeds the card",
      FormatBytes(host_copies_.limit()).c_str());
}

void ManagedEngine::Free(const Allocation& allocation) {
  const absl::MutexLock lock(&mutex_);
  Flush();
  const Bytes footprint = ManagedPool::Footprint(allocation.size());
  const bool large = kManagedTraits.granularity.Plans(footprint);
  ForEachPiece(allocation, [&](UnitId unit, Range range) {
    Locate(units_.at(unit), Whereabouts::kUnknown);
    units_.erase(unit);
    by_address_.erase(range.address);
  });
  if (large) {
    // No prefetch may reach the range once the pool has it back.
    const std::array tickets = {last_eviction_, last_fetch_};
    const Unlocked unlocked(mutex_);
    for (const Ticket& ticket : tickets) {
      if (ticket.valid()) ticket.get().Synchronize();
    }
  }
  pool_.Free({allocation.address, footprint});
  (large ? unit_bytes_ : small_bytes_) -= footprint;
  SettleHostShare();
}

bool ManagedEngine::Encloses(CUdeviceptr address) const {
  const absl::MutexLock lock(&mutex_);
  return pool_.Contains(address);
}

CUresult ManagedEngine::SetContiguous(Bytes bytes) {
  const absl::MutexLock lock(&mutex_);
  return pool_.SetContiguous(bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

void ManagedEngine::CountForeign(std::int64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  foreign_bytes_ += bytes;
  SettleHostShare();
}

Bytes ManagedEngine::Available() const {
  const absl::MutexLock lock(&mutex_);
  return std::clamp(RoomForCopies(), RoomOnCard(), RoomOnCard() + ledger_.left());
}

Bytes ManagedEngine::Capacity() const {
  const absl::MutexLock lock(&mutex_);
  return CapacityLocked();
}

Bytes ManagedEngine::CapacityLocked() const {
  return Minus(allowance_, RoundUp(small_bytes_, Granularity::kPage) + foreign_bytes_);
}

bool ManagedEngine::Oversubscribed() const {
  const absl::MutexLock lock(&mutex_);
  return attributing_ && host_share_ > 0;
}

void ManagedEngine::SetCapturing(bool capturing) {
  const absl::MutexLock lock(&mutex_);
  Flush();
  capturing_ = capturing;
}

void ManagedEngine::ForgetStream(CUstream stream) {
  const absl::MutexLock lock(&mutex_);
  lanes_.Close(stream);
}

void ManagedEngine::MarkProgress() {
  const absl::MutexLock lock(&mutex_);
  if (!capturing_) progress_ = lanes_.MarkAll();
}

std::vector<Use> ManagedEngine::CollectFaults() {
  const ScopedContext context(setup_.context);
  const RelaxedCapture relaxed;
  const absl::MutexLock lock(&mutex_);
  const std::vector<Event> marks = std::exchange(progress_, {});
  std::vector<tracer::DemandAccess> accesses;
  {
    const Unlocked unlocked(mutex_);
    const absl::Time deadline = absl::Now() + kLongestWaitForFaults;
    for (const Event& mark : marks) mark.Await(deadline - absl::Now());
    accesses = CollectAccesses(setup_.device);
  }
  std::vector<Use> uses;
  for (const tracer::DemandAccess& access : accesses) {
    const std::optional<Tick> tick = clock_.TickOf(access.launch);
    auto it = by_address_.upper_bound(access.address);
    if (it != by_address_.begin()) --it;
    for (; tick && it != by_address_.end() && it->first < access.address + access.length; ++it) {
      Unit& unit = units_.at(it->second);
      const Range& range = unit.range;
      const bool repeat =
          !uses.empty() && uses.back().tick == *tick && uses.back().unit == it->second;
      if (range.end() > access.address && !repeat) {
        uses.push_back({*tick, it->second, range.size, {}, Evidence::kFault});
        // Otherwise it would take room that the plan counts on, and never be evicted again.
        if (unit.whereabouts == Whereabouts::kHost) Locate(unit, Whereabouts::kUnknown);
      }
    }
  }
  return uses;
}

}  // namespace forefetch::managed
