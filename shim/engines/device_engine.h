// An engine as the runtime sees it: the allocator of one CUDA context, and the calls that keep its
// memory valid for every launch, predicted or not.
#pragma once

#include <cuda.h>

#include <functional>
#include <span>
#include <vector>

#include "prefetch/model/identity.h"
#include "prefetch/policy/engine.h"
#include "prefetch/policy/pilot.h"
#include "tracer/events/events.h"

namespace forefetch {

struct Allocation {
  tracer::AllocationId id = tracer::kNoAllocation;
  Identity identity;  // Holds the size that the program asked for.
  CUdeviceptr address = 0;

  Bytes size() const { return identity.size; }
};

// A kernel launch, a copy or a memset.
struct Work {
  Tick tick = 0;
  tracer::LaunchIndex index = tracer::kNoLaunch;
  KernelKey kernel{};
  tracer::KernelId kernel_id = tracer::kNoKernel;
  CUstream stream = nullptr;
  std::span<Need> needs;
};

struct EngineSetup {
  CUcontext context = nullptr;
  CUdevice device = 0;
  Bytes card_bytes = 0;
  Bytes gpu_budget = 0;
  // The other contexts whose work may use this one's memory. Call it with no lock held.
  std::function<std::vector<CUcontext>()> neighbours;
};

// Thread-safe. Every call expects the engine's context to be current.
class DeviceEngine : public Engine {
 public:
  // Fills in the address. Out of memory means that host memory is spent too.
  virtual CUresult Allocate(Allocation& allocation) = 0;
  // Warns if a limit of the engine's own, rather than the host budget, refuses this request.
  virtual void ExplainRefusal(Bytes /*request*/) const {}
  // The GPU has finished with it.
  virtual void Free(const Allocation& allocation) = 0;
  // Whether the driver would take the address for part of something that the engine allocated.
  virtual bool Encloses(CUdeviceptr /*address*/) const { return false; }
  // Large allocations lie end to end, up to `bytes` in all, until this is called with 0.
  virtual CUresult SetContiguous(Bytes bytes) = 0;
  // What could still be allocated, on the card and off it.
  virtual Bytes Available() const = 0;

  // Bracket the driver's call. `Release` follows only a successful `Acquire`.
  virtual CUresult Acquire(const Work& work) = 0;
  virtual void Release(const Work& work) = 0;

  // Whether the unit may be part of a plan.
  virtual bool Plannable(UnitId /*unit*/) const { return true; }
  // The allocation's address will be used where forefetch cannot see. If `elsewhere`, that is in
  // another context, whose work no drain of this one covers.
  virtual CUresult Escape(const Allocation& /*allocation*/, bool /*elsewhere*/) {
    return CUDA_SUCCESS;
  }
  // Another device will use this one's memory.
  virtual void AdmitPeer(CUdevice /*peer*/) {}
  // A kernel launch came through the hooks, so launches can be held.
  virtual void NoteLaunchesSeen() {}

  // Frees device memory for a call that ran out of it. False if there is none to give.
  virtual bool GiveUpRoom(Bytes bytes) = 0;
  // Device memory that the program took (positive) or returned without going through `Allocate`.
  virtual void CountForeign(std::int64_t bytes) = 0;

  // While any stream captures, the engine neither moves data nor touches the program's streams.
  virtual void SetCapturing(bool capturing) = 0;
  virtual void ForgetStream(CUstream stream) = 0;
  // Stops the engine's threads for good. Memory stays valid.
  virtual void Stop() = 0;
};

}  // namespace forefetch
