// The checks that use the GPU. They take a few tens of MiB, for a moment.
#include <algorithm>
#include <array>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/counters.h"
#include "base/driver.h"
#include "tools/doctor/checks.h"
#include "tracer/cupti/cupti_search.h"
#include "tracer/cupti/gpu_tracer.h"

// Returns an error that names the driver call, if it fails.
#define FOREFETCH_TRY(function, ...)                                                        \
  do {                                                                                      \
    if (const CUresult result = Cuda().function(__VA_ARGS__); result != CUDA_SUCCESS) {     \
      return absl::InternalError(absl::StrCat("cu" #function " gave ", ErrorName(result))); \
    }                                                                                       \
  } while (false)

namespace forefetch {
namespace {

// The best of a few copies, timed on the GPU's clock.
absl::StatusOr<double> CopyRate(CUdeviceptr to, CUdeviceptr from, Bytes size) {
  std::array<CUevent, 2> events{};
  const absl::Cleanup destroy = [&events] {
    for (CUevent event : events) Cuda().EventDestroy(event);
  };
  for (CUevent& event : events) FOREFETCH_TRY(EventCreate, &event, CU_EVENT_DEFAULT);
  double best = 0;
  for (int attempt = 0; attempt < 5; ++attempt) {
    FOREFETCH_TRY(EventRecord, events[0], nullptr);
    FOREFETCH_TRY(MemcpyAsync, to, from, size, nullptr);
    FOREFETCH_TRY(EventRecord, events[1], nullptr);
    FOREFETCH_TRY(EventSynchronize, events[1]);
    float milliseconds = 0;
    FOREFETCH_TRY(EventElapsedTime, &milliseconds, events[0], events[1]);
    best = std::max(best, static_cast<double>(size) * 1e3 / milliseconds);
  }
  return best;
}

}  // namespace

absl::StatusOr<LinkRates> MeasureLink() {
  constexpr Bytes kSize = MiB(64);
  void* pinned = nullptr;
  FOREFETCH_TRY(MemHostAlloc, &pinned, kSize, 0);
  const absl::Cleanup free_pinned = [pinned] { Cuda().MemFreeHost(pinned); };
  CUdeviceptr device = 0;
  FOREFETCH_TRY(MemAlloc, &device, kSize);
  const absl::Cleanup free_device = [device] { Cuda().MemFree(device); };

  const auto host = reinterpret_cast<CUdeviceptr>(pinned);
  const absl::StatusOr<double> to_gpu = CopyRate(device, host, kSize);
  if (!to_gpu.ok()) return to_gpu.status();
  const absl::StatusOr<double> to_host = CopyRate(host, device, kSize);
  if (!to_host.ok()) return to_host.status();
  return LinkRates{.to_gpu = *to_gpu, .to_host = *to_host};
}

absl::StatusOr<std::string> CheckCupti() {
  const absl::StatusOr<tracer::CuptiLibrary> library = tracer::OpenCupti();
  if (!library.ok()) return library.status();
  absl::Status status = tracer::SetAttribution(true);
  status.Update(tracer::SetAttribution(false));
  if (!status.ok()) return status;
  return library->path;
}

#if FOREFETCH_MANAGED
namespace {

// Writes `memory` from the CPU, which takes it off the GPU, then from the GPU, and counts the
// faults that CUPTI reports for that.
absl::StatusOr<std::uint64_t> FaultsOnTouch(CUdeviceptr memory, Bytes size,
                                            const CUmemLocation* prefetch_to) {
  std::memset(reinterpret_cast<void*>(memory), 1, size);
  if (prefetch_to != nullptr)
    FOREFETCH_TRY(MemPrefetchAsync, memory, size, *prefetch_to, 0, nullptr);
  FOREFETCH_TRY(CtxSynchronize);
  const std::uint64_t before = ProcessCounters().gpu_faults;
  FOREFETCH_TRY(MemsetD8Async, memory, 2, size, nullptr);
  FOREFETCH_TRY(CtxSynchronize);
  // CUPTI promises no deadline for fault records.
  for (int poll = 0; poll < 5; ++poll) {
    absl::SleepFor(absl::Milliseconds(40));
    tracer::CollectDemand();
  }
  return ProcessCounters().gpu_faults - before;
}

}  // namespace

absl::StatusOr<std::uint64_t> TestManagedMemory(int device) {
  if (absl::Status status = tracer::EnableFaultTracing(); !status.ok()) return status;
  constexpr Bytes kSize = MiB(8);
  CUdeviceptr memory = 0;
  FOREFETCH_TRY(MemAllocManaged, &memory, kSize, CU_MEM_ATTACH_GLOBAL);
  const absl::Cleanup free_memory = [memory] { Cuda().MemFree(memory); };

  absl::StatusOr<std::uint64_t> cold = FaultsOnTouch(memory, kSize, nullptr);
  if (!cold.ok()) return cold;
  if (*cold == 0) return absl::InternalError("touching host pages gave no fault record");
  const CUmemLocation gpu = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
  absl::StatusOr<std::uint64_t> warm = FaultsOnTouch(memory, kSize, &gpu);
  if (!warm.ok()) return warm;
  if (*warm > 0) return absl::InternalError(absl::StrCat(*warm, " faults followed a prefetch"));
  return cold;
}
#endif

}  // namespace forefetch
