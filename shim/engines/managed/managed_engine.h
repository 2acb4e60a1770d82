// The engine that hands out managed memory and prefetches it in and out. The driver pages in
// whatever is missing, so a wrong guess here costs a fault and never a result.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/node_hash_map.h"
#include "prefetch/model/outlook.h"
#include "shim/cuda/lanes.h"
#include "shim/engines/budget.h"
#include "shim/engines/managed/fault_feed.h"
#include "shim/engines/managed/managed_pool.h"
#include "shim/engines/managed/prefetch_queue.h"

namespace forefetch::managed {

class ManagedEngine final : public DeviceEngine {
 public:
  // `ledger` is charged for what exceeds the card. Once anything does, `host_copies` is charged for
  // everything, because the driver keeps the host pages of whatever it has once evicted.
  ManagedEngine(const EngineSetup& setup, HostLedger& ledger, Quota& host_copies,
                const Options& options);
  ~ManagedEngine() override;

  // Allocation and faults: managed_engine.cpp.
  CUresult Allocate(Allocation& allocation) override;
  void ExplainRefusal(Bytes request) const override;
  void Free(const Allocation& allocation) override;
  bool Encloses(CUdeviceptr address) const override;
  CUresult SetContiguous(Bytes bytes) override;
  Bytes Available() const override;
  // The driver displaces managed pages by itself.
  bool GiveUpRoom(Bytes /*bytes*/) override { return false; }
  void CountForeign(std::int64_t bytes) override;
  Bytes Capacity() const override;
  bool Oversubscribed() const override;
  bool SeesFaults() const override { return true; }
  void MarkProgress() override;
  std::vector<Use> CollectFaults() override;
  void SetCapturing(bool capturing) override;
  void ForgetStream(CUstream stream) override;
  void Stop() override;

  // Replay: managed_replay.cpp.
  CUresult Acquire(const Work& work) override;
  void Release(const Work& work) override;
  Costs MoveCosts() const override;
  Bytes MissedBytes() const override { return missed_; }
  bool KeepsResidentSet() const override { return options_.managed_policy == ManagedPolicy::kPlan; }
  void Arrange(const Plan& plan) override;
  void StandDown() override;
  void Bring(UnitId unit, Tick due) override;
  void Evict(UnitId unit, Tick due) override;
  void Commit() override;

 private:
  // As far as we know: the driver does not say, and faults move pages behind our back.
  enum class Whereabouts : std::uint8_t { kUnknown, kCard, kHost };

  struct Unit {
    Range range;
    tracer::AllocationId allocation;
    Outlook outlook;
    Whereabouts whereabouts;
    Mentions mentions;
    Ticket arrival;    // Of a prefetch that no launch has waited for yet.
    Ticket departure;  // Of an eviction that no fetch has waited for yet.
  };
  struct Arrival {
    Tick due;
    Ticket ticket;
  };
  struct Departure {
    Bytes bytes;
    Ticket ticket;
  };

  // These need the lock held.
  Unit* Find(UnitId unit);
  bool SettleHostShare();
  Bytes RoomOnCard() const;
  Bytes RoomForCopies() const;
  void Locate(Unit& unit, Whereabouts whereabouts);
  void QueueBring(Unit& unit, Tick due);
  void QueueEviction(Unit& unit);
  void Flush();
  void FlushEvictions();
  void FlushBrings();
  void RefreshResidents();
  void AwaitRoom(Bytes held);
  Bytes CapacityLocked() const;
  std::vector<Range> Coalesce(std::vector<Range> ranges) const;
  bool replaying() const { return planned_ && !capturing_; }

  const EngineSetup setup_;
  const Options& options_;
  const Bytes allowance_;
  HostLedger& ledger_;
  Quota& host_copies_;
  std::atomic<Bytes> missed_ = 0;

  mutable absl::Mutex mutex_;  // Guards everything below.
  ManagedPool pool_;
  absl::node_hash_map<UnitId, Unit> units_;
  absl::btree_map<CUdeviceptr, UnitId> by_address_;
  Bytes unit_bytes_ = 0;
  Bytes small_bytes_ = 0;
  Bytes foreign_bytes_ = 0;
  Bytes card_bytes_ = 0;  // Of the units at kCard.
  Bytes device_share_ = 0;
  Bytes host_share_ = 0;
  Bytes copies_share_ = 0;

  Tick now_ = 0;
  LaunchClock clock_;
  Lanes lanes_;
  std::shared_ptr<Lane> latest_lane_;
  std::vector<Event> progress_;
  bool attributing_ = false;
  bool capturing_ = false;
  bool planned_ = false;
  bool stopped_ = false;

  std::vector<Unit*> leaving_;  // Hinted, and not yet committed.
  std::vector<Unit*> arriving_;
  std::unique_ptr<PrefetchQueue> outbound_;
  std::unique_ptr<PrefetchQueue> inbound_;
  Ticket last_eviction_;
  Ticket last_fetch_;
  std::deque<Arrival> arrivals_;
  std::deque<Departure> departures_;  // That no fetch has waited for, so their room is still taken.
  Bytes departing_bytes_ = 0;
  std::vector<Ticket> fetch_after_;  // The evictions that the next fetch must follow.
};

}  // namespace forefetch::managed
