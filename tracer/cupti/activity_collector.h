// Turns CUPTI's activity records into events for the recorder and accesses for the engine.
#pragma once

#include <cupti_activity.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "tracer/cupti/attributor.h"
#include "tracer/cupti/gpu_tracer.h"

namespace forefetch::tracer {

// Takes an event under any lock, and returns whether it was recorded.
using EventSink = bool (*)(const Event& event) noexcept;

// Thread-safe. Calls no CUPTI function, so that CUPTI's own threads may call it.
class ActivityCollector {
 public:
  // Kernel timing has been turned on or off. Either way what was pending is settled and forgotten.
  void SetTiming(bool on);
  void SetKeepDemand(bool on);
  // A recording is about to start: its kernel names and its faults start afresh. From now on events
  // go to `sink`.
  void BeginRecording(EventSink sink);

  void Submitted(std::uint32_t correlation, LaunchIndex launch, Attributor::Expect expect);
  void Failed(std::uint32_t correlation);
  void Finished(std::uint32_t correlation);
  void Consume(const CUpti_Activity& record);
  // CUPTI had no room for this many records.
  void Lost(std::uint64_t records);

  // Passes on the faults whose launch is now known; with `all`, the rest too.
  void Settle(bool all);
  Attributor::Progress progress() const;
  std::vector<DemandAccess> TakeDemand();
  FaultList Faults(std::size_t newest) const;

 private:
  static constexpr std::size_t kMaxDemand = std::size_t{1} << 21;

  void OnKernel(const CUpti_ActivityKernel9& record) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  template <typename CopyRecord>
  void OnCopy(const CopyRecord& record, Processor source, Processor destination)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnUnifiedMemory(const CUpti_ActivityUnifiedMemoryCounter2& record)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Remember(const RecentFault& fault) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Attribute(const Attributor::Held& held) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SettleLocked(bool all) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Release(const Attributor::Held& held) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Record(const Event& event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  KernelId Intern(const char* name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  EventSink sink_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool timing_ ABSL_GUARDED_BY(mutex_) = false;
  bool keep_demand_ ABSL_GUARDED_BY(mutex_) = false;
  Attributor attributor_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, KernelId> kernels_ ABSL_GUARDED_BY(mutex_);
  std::vector<DemandAccess> demand_ ABSL_GUARDED_BY(mutex_);
  std::deque<RecentFault> recent_faults_ ABSL_GUARDED_BY(mutex_);
  std::uint64_t faults_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace forefetch::tracer
