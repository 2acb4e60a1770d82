// One CUDA context under forefetch: its engine, its pilot and its allocations.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "prefetch/policy/pilot.h"
#include "shim/engines/device_engine.h"
#include "shim/memory/reuse_cache.h"

namespace forefetch {

class Process;

// Thread-safe. The context must be current.
class Device {
 public:
  Device(Process& process, const EngineSetup& setup, std::unique_ptr<DeviceEngine> engine,
         const Granularity& granularity);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  CUresult Allocate(Bytes size, CUdeviceptr& address);
  // Waits for the context's work, as cudaFree does. During a capture the free is put off instead.
  CUresult Free(CUdeviceptr address);
  void FreeDeferred() { Retire({}); }

  // Neither waits on the host. `ordered` says that `stream` is behind all uses of the memory.
  CUresult AllocateInStream(Bytes size, CUstream stream, CUdeviceptr& address);
  void FreeInStream(const Allocation& allocation, CUstream stream, bool ordered);

  // See DeviceEngine. Cached allocations lie elsewhere, so none is reused meanwhile.
  CUresult SetContiguous(Bytes bytes);

  // Returns memory to the driver for a call that ran out of it. False if there is none to return.
  bool GiveUpRoom(Bytes bytes);
  // Once that call is over: takes back what it left.
  void ReclaimRoom() { engine_->CountForeign(0); }
  // Sets the profile's plan aside if the program's allocations turn out not to be these.
  void Expect(absl::flat_hash_set<UnitId> allocations, Bytes bytes);
  void ForgetStream(CUstream stream);
  // True the first time only.
  bool KeepContext() { return !context_kept_.exchange(true); }
  void Stop();

  const EngineSetup& setup() const { return setup_; }
  const Granularity& granularity() const { return granularity_; }
  DeviceEngine& engine() const { return *engine_; }
  Pilot& pilot() { return pilot_; }

 private:
  CUresult Create(Bytes size, Bytes requested, CUdeviceptr& address);
  void Destroy(const Allocation& allocation);
  // As `Create`, but at the expense of the cache, and with the context's own error if it has one.
  CUresult CreateOrShed(Bytes size, Bytes requested, CUdeviceptr& address);
  // Destroys these and the deferred ones once the GPU has finished with them.
  CUresult Retire(std::vector<Allocation> allocations);
  void EndLoan(const Allocation& allocation) ABSL_EXCLUSIVE_LOCKS_REQUIRED(cache_mutex_);
  // Frees cached allocations down to `keep` bytes. False if there were none to free.
  bool Shed(Bytes keep);
  // The same, if the cache is out of proportion to what the program uses.
  void ShedExcess();
  std::optional<Event> Fence();
  void CheckExpected(Identity identity);

  Process& process_;
  const EngineSetup setup_;
  const Granularity granularity_;
  const std::unique_ptr<DeviceEngine> engine_;
  Pilot pilot_;
  std::atomic<bool> context_kept_ = false;

  absl::Mutex mutex_;
  Identities identities_ ABSL_GUARDED_BY(mutex_);
  std::vector<Allocation> deferred_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<UnitId> expected_ ABSL_GUARDED_BY(mutex_);
  std::int64_t unexpected_allowance_ ABSL_GUARDED_BY(mutex_) = 0;

  absl::Mutex cache_mutex_;
  ReuseCache cache_ ABSL_GUARDED_BY(cache_mutex_);
  bool contiguous_ ABSL_GUARDED_BY(cache_mutex_) = false;
  // Allocated in stream order, and not yet freed by either kind of free.
  absl::flat_hash_set<CUdeviceptr> loans_ ABSL_GUARDED_BY(cache_mutex_);
  Bytes lent_ ABSL_GUARDED_BY(cache_mutex_) = 0;
  Bytes most_lent_ ABSL_GUARDED_BY(cache_mutex_) = 0;
  // A graph may use these on any replay, so they are never reused.
  absl::flat_hash_set<CUdeviceptr> captured_ ABSL_GUARDED_BY(cache_mutex_);
  // Without hooks, an allocation is the only sign of a capture.
  std::atomic<CUstream> seen_capturing_ = nullptr;
};

// Nothing if the driver will not say.
std::optional<bool> IsCapturing(CUstream stream);
// The error that an illegal access or the like has left on the current context, if any.
CUresult StickyErrorOr(CUresult result);
// The context in which the stream's work runs, or null. For one that captures, the current one.
CUcontext ContextOf(CUstream stream);

}  // namespace forefetch
