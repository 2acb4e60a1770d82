#include "shim/runtime/callback_observer.h"

#include "base/counters.h"
#include "shim/runtime/guard.h"
#include "shim/runtime/submission.h"
#include "tracer/cupti/gpu_tracer.h"

namespace forefetch {
namespace {

thread_local std::unique_ptr<Submission> under_way;

class CallbackObserver final : public tracer::ApiObserver {
 public:
  tracer::LaunchIndex OnLaunchEnter(const KernelLaunch& launch) override {
    Process* process = Process::Get();
    ++ProcessCounters().launches;
    if (process == nullptr ||
        !(Gate().Has(LaunchGate::kPressure) || Gate().Has(LaunchGate::kRecording))) {
      return tracer::kNoLaunch;
    }
    Attempt([&] {
      // No hook tells of captures either, and nothing of ours may enter one.
      if (IsCapturing(launch.stream).value_or(true)) return;
      auto submission = std::make_unique<Submission>(*process, tracer::LaunchKind::kKernel,
                                                     launch.stream, Submission::Purpose::kCall);
      submission->AddArguments({launch.function, launch.stream, launch.parameters, launch.extra});
      if (submission->Begin() == CUDA_SUCCESS) under_way = std::move(submission);
    });
    return under_way ? under_way->index() : tracer::kNoLaunch;
  }

  void OnLaunchExit(const KernelLaunch& /*launch*/, CUresult /*result*/) override {
    under_way.reset();
  }

  void OnManagedAllocation(CUdeviceptr address, std::size_t size) override {
    if (!inside_runtime) runtime::ObserveManaged(&address, size, [] { return CUDA_SUCCESS; });
  }

  void OnFree(CUdeviceptr address) override {
    Process* process = Process::Get();
    if (process == nullptr || inside_runtime) return;
    const std::optional<RegionMap::Entry> entry = process->regions().Find(address);
    if (entry && entry->owner == nullptr) process->Forget(address);
  }
};

}  // namespace

void ObserveThroughCupti(bool on) {
  static auto* const observer = new CallbackObserver;
  if (const absl::Status status = tracer::SetApiObserver(on ? observer : nullptr); !status.ok()) {
    AddNote("launches were not seen: " + std::string(status.message()));
  }
}

}  // namespace forefetch
