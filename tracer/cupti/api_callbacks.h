// CUPTI's callbacks on driver calls: they give each launch's correlation id, and feed an observer.
#pragma once

#include <cupti_callbacks.h>

#include <atomic>
#include <vector>

#include "tracer/cupti/activity_collector.h"
#include "tracer/cupti/gpu_tracer.h"

namespace forefetch::tracer {

// Thread-safe.
class ApiCallbacks {
 public:
  // The driver-domain callbacks that timing and an observer need.
  static std::vector<CUpti_CallbackId> Wanted(bool timing, bool observer);

  explicit ApiCallbacks(ActivityCollector& collector) : collector_(collector) {}

  void set_observer(ApiObserver* observer) { observer_ = observer; }
  // Whether a stream capture is under way, as far as the enabled callbacks have shown.
  bool capturing() const { return captures_ > 0; }
  void ForgetCaptures() { captures_ = 0; }

  void Handle(CUpti_CallbackId id, const CUpti_CallbackData& call);

 private:
  void OnKernel(const ApiObserver::KernelLaunch& launch, const CUpti_CallbackData& call);
  void OnWork(LaunchIndex launch, Attributor::Expect expect, const CUpti_CallbackData& call);

  void OnMemory(CUpti_CallbackId id, const CUpti_CallbackData& call);

  ActivityCollector& collector_;
  std::atomic<ApiObserver*> observer_{nullptr};
  std::atomic<int> captures_{0};
};

}  // namespace forefetch::tracer
