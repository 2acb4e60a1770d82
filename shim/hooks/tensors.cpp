// Hears what PyTorch's allocator tells its profiler, and passes that on. The function has had this
// signature since PyTorch 2.1, and is called whether or not anything is being profiled.
#include <dlfcn.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "shim/hooks/real_function.h"
#include "shim/runtime/runtime.h"

#define REPORT_SYMBOL "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"

namespace forefetch::hooks {

// c10::Device.
struct TorchDevice {
  std::int8_t type;
  std::int8_t index;
};

// `size` is the rounded block's, and negative for a free.
[[gnu::visibility("default")]] void ReportMemoryUsage(void* address, std::int64_t size,
                                                      std::size_t allocated, std::size_t reserved,
                                                      TorchDevice device) __asm__(REPORT_SYMBOL);

namespace {

constexpr std::int8_t kCuda = 1;

constinit std::atomic<void*> real_report = nullptr;

[[gnu::cold, gnu::noinline]] void* FindReal(const void* caller) noexcept {
  void* found = FindForCaller(caller, REPORT_SYMBOL);
  // Its address is remembered, so its library must stay.
  Dl_info library{};
  if (found != nullptr && dladdr(found, &library) != 0 &&
      dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE) == nullptr) {
    dlerror();
  }
  real_report.store(found, std::memory_order_release);
  return found;
}

}  // namespace

// The profiler may throw, so this frame has nothing to clean up.
void ReportMemoryUsage(void* address, std::int64_t size, std::size_t allocated,
                       std::size_t reserved, TorchDevice device) {
  if (device.type == kCuda) runtime::ReportTensor(reinterpret_cast<CUdeviceptr>(address), size);
  void* real = real_report.load(std::memory_order_acquire);
  if (real == nullptr) real = FindReal(__builtin_return_address(0));
  if (real != nullptr)
    reinterpret_cast<decltype(&ReportMemoryUsage)>(real)(address, size, allocated, reserved,
                                                         device);
}

}  // namespace forefetch::hooks
