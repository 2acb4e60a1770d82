// The engine that uses no managed memory. Small allocations are plain. Large ones are blocks, which
// are resident, far or streamed; docs/architecture.md gives the rules that keep that correct.
#pragma once

#include <atomic>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "base/options.h"
#include "shim/engines/pinned/far_probe.h"
#include "shim/engines/pinned/movers/evictor.h"
#include "shim/engines/pinned/movers/fetcher.h"
#include "shim/engines/pinned/placer.h"

namespace forefetch::pinned {

// Says, once, that streaming may be the cause of an illegal address, and how to turn it off.
void ExplainIllegalAddress();

class PinnedEngine final : public DeviceEngine {
 public:
  PinnedEngine(const EngineSetup& setup, HostLedger& ledger, const Options& options);
  ~PinnedEngine() override;

  // Allocation: pinned_allocation.cpp.
  CUresult Allocate(Allocation& allocation) override;
  void Free(const Allocation& allocation) override;
  CUresult SetContiguous(Bytes bytes) override;
  Bytes Available() const override;
  bool GiveUpRoom(Bytes bytes) override;
  void CountForeign(std::int64_t bytes) override;
  Bytes Capacity() const override;
  bool Oversubscribed() const override;

  // Keeping blocks valid for each call: pinned_access.cpp.
  CUresult Acquire(const Work& work) override;
  void Release(const Work& work) override;
  CUresult Escape(const Allocation& allocation, bool elsewhere) override;
  void AdmitPeer(CUdevice peer) override;
  void NoteLaunchesSeen() override;
  void SetCapturing(bool capturing) override;
  void ForgetStream(CUstream stream) override;

  // Plans: pinned_engine.cpp.
  bool Plannable(UnitId unit) const override;
  Costs MoveCosts() const override;
  FarTimes MeasuredFarTimes() const override;
  absl::flat_hash_set<UnitId> FarUnits() const override;
  Bytes MissedBytes() const override { return missed_; }
  void Arrange(const Plan& plan) override;
  void StandDown() override;
  void Bring(UnitId unit, Tick due) override;
  void Evict(UnitId unit, Tick due) override;
  void Stop() override;

 private:
  enum class Pending : std::uint8_t { kNothing, kArrange, kStandDown };

  // These need the lock held, and may let go of it.
  bool MayMove() const { return launches_seen_ && !fixed_placement_ && !shared_.capturing; }
  void UpdateLimit();
  bool MakeRoom(Bytes wanted);
  bool AllocatePlain(Allocation& allocation);
  CUresult AllocateBlock(Allocation& allocation);
  std::unique_ptr<Block> Address(const Allocation& allocation);
  CUresult Back(Block& block, Bytes on_device);
  void Destroy(Block& block);

  CUresult Secure(Block& block, const Work& work, bool doubtful);
  bool AwaitFetch(Block& block, const Work& work);
  bool EvictForFetch(const Block& block);
  void ConsiderPromotion(Block& block, const Work& work);
  CUresult MapForGood(Block& block);

  void ApplyPending();
  bool ApplyArrangement();
  bool StartMovers();
  void MapEverything();

  const bool fixed_placement_;
  HostLedger& ledger_;
  Residency shared_;
  std::atomic<Bytes> missed_ = 0;

  // Guarded by shared_.mutex.
  Placer placer_{shared_};
  FarProbe probe_{shared_.setup.device};
  std::unique_ptr<Fetcher> fetcher_;
  std::unique_ptr<Evictor> evictor_;
  absl::flat_hash_map<UnitId, Plan::Unit> planned_;
  Pending pending_ = Pending::kNothing;
  bool launches_seen_ = false;
  bool any_oversized_ = false;
  bool streaming_forbidden_;
  absl::flat_hash_map<CUdeviceptr, Bytes> plain_;
  Bytes plain_bytes_ = 0;
  Bytes foreign_bytes_ = 0;
  Bytes block_bytes_ = 0;
  std::shared_ptr<Window> contiguous_;
  Bytes contiguous_left_ = 0;
  CUdeviceptr contiguous_next_ = 0;
};

}  // namespace forefetch::pinned
