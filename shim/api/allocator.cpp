// PyTorch's pluggable allocator.
#include <dlfcn.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include "base/counters.h"
#include "forefetch_allocator.h"
#include "shim/runtime/guard.h"
#include "shim/runtime/process.h"

namespace forefetch {
namespace {

constexpr int kMostDevices = 64;
constexpr Bytes kLargestContiguous = Bytes{1} << 44U;

// PyTorch uses the primary context. It is retained for good, as PyTorch retains it.
CUcontext PrimaryContext(int device) {
  static constinit std::array<std::atomic<CUcontext>, kMostDevices> contexts{};
  if (device < 0 || device >= kMostDevices) return nullptr;
  CUcontext context = contexts.at(device);
  if (context == nullptr && Cuda().DevicePrimaryCtxRetain(&context, device) == CUDA_SUCCESS) {
    contexts.at(device) = context;
  }
  return context;
}

// `body` gets null where nothing is redirected.
[[gnu::noinline]] CUresult OnDevice(int device, auto body) noexcept {
  if (Process::Get() == nullptr) {
    if (const CUresult result = runtime::Init([] { return Cuda().Init(0); });
        result != CUDA_SUCCESS)
      return result;
  }
  return Guarded([&] {
    CUcontext primary = PrimaryContext(device);
    if (primary == nullptr || Process::Get() == nullptr) return CUDA_ERROR_INVALID_DEVICE;
    CUcontext current = nullptr;
    Cuda().CtxGetCurrent(&current);
    std::optional<ScopedContext> context;
    if (current != primary) context.emplace(primary);
    const SpareCaptures spare;
    return body(Process::Get()->CurrentDevice().get());
  });
}

CUstream StreamOf(void* stream) {
  return stream == nullptr ? CU_STREAM_LEGACY : static_cast<CUstream>(stream);
}

void* PointerTo(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void FreeOnDevice(void* pointer, int device, auto release) {
  if (pointer == nullptr) return;
  const auto address = reinterpret_cast<CUdeviceptr>(pointer);
  OnDevice(device, [&](Device* ours) {
    if (ours == nullptr) return Cuda().MemFree(address);
    const std::optional<RegionMap::Entry> entry = Process::Get()->regions().Exchange(address, 0);
    if (entry && entry->owner != nullptr && entry->requested > 0) {
      release(*entry->owner, entry->region);
    } else {
      FOREFETCH_WARN_ONCE("the allocator was asked to free %p, which it does not hold", pointer);
    }
    return CUDA_SUCCESS;
  });
}

// Valid until this thread's next failure.
[[gnu::noinline]] const char* DescribeFailure(CUresult result, Bytes size, int device) noexcept {
  static constinit thread_local std::array<char, 256> text{};
  const Counters& counters = ProcessCounters();
  std::snprintf(text.data(), text.size(),
                "%s: forefetch could not allocate %s on device %d, with %s in use, a GPU budget of "
                "%s and a host budget of %s",
                result == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA out of memory" : ErrorName(result),
                FormatBytes(size).c_str(), device, FormatBytes(counters.allocated_bytes).c_str(),
                FormatBytes(counters.gpu_budget).c_str(),
                FormatBytes(counters.host_budget).c_str());
  return text.data();
}

// This library has a C++ runtime of its own, and the program aborts if one runtime's unwinder meets
// the other's handlers. So the program's runtime throws, through frames with nothing to clean up.
[[noreturn, gnu::noinline]] void ThrowInHost(const char* message) {
  if (void* runtime = dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD)) {
    void* raise = RealDlsym()(runtime, "_ZSt21__throw_runtime_errorPKc");
    if (raise != nullptr) reinterpret_cast<void (*)(const char*)>(raise)(message);
  }
  Warn("%s", message);
  std::abort();
}

int SetContiguous(int device, Bytes bytes) {
  const CUresult result =
      bytes > kLargestContiguous ? CUDA_ERROR_OUT_OF_MEMORY : OnDevice(device, [&](Device* ours) {
        return ours != nullptr ? ours->SetContiguous(bytes) : CUDA_ERROR_NOT_SUPPORTED;
      });
  if (result == CUDA_SUCCESS) return 0;
  Warn("cannot set aside a block of %s on device %d: %s", FormatBytes(bytes).c_str(), device,
       ErrorName(result));
  return -1;
}

}  // namespace
}  // namespace forefetch

using forefetch::Cuda;
using forefetch::Device;
using forefetch::Region;

void* forefetch_alloc(size_t size, int device, void* stream) {
  if (size == 0) return nullptr;
  CUdeviceptr address = 0;
  const CUresult result = forefetch::OnDevice(device, [&](Device* ours) {
    return ours != nullptr ? ours->AllocateInStream(size, forefetch::StreamOf(stream), address)
                           : Cuda().MemAlloc(&address, size);
  });
  if (result == CUDA_SUCCESS) return forefetch::PointerTo(address);
  forefetch::ThrowInHost(forefetch::DescribeFailure(result, size, device));
}

void forefetch_free(void* pointer, size_t /*size*/, int device, void* stream) {
  // PyTorch does not pass on record_stream, so other streams may be using the memory too.
  forefetch::FreeOnDevice(pointer, device, [&](Device& ours, const Region& region) {
    ours.FreeInStream(region, forefetch::StreamOf(stream), false);
  });
}

void* managed_alloc(size_t size, int device, void* stream) {
  return forefetch_alloc(size, device, stream);
}

void managed_free(void* pointer, size_t size, int device, void* stream) {
  forefetch_free(pointer, size, device, stream);
}

void* forefetch_segment_alloc(size_t size, int device, void* /*stream*/) {
  CUdeviceptr address = 0;
  if (size == 0) return nullptr;
  const CUresult result = forefetch::OnDevice(device, [&](Device* ours) {
    return ours != nullptr ? ours->Allocate(size, address) : Cuda().MemAlloc(&address, size);
  });
  return result == CUDA_SUCCESS ? forefetch::PointerTo(address) : nullptr;
}

void forefetch_segment_free(void* pointer, size_t /*size*/, int device, void* /*stream*/) {
  forefetch::FreeOnDevice(pointer, device,
                          [](Device& ours, const Region& region) { ours.Free(region.address); });
}

int forefetch_contiguous_begin(int device, size_t bytes) {
  return forefetch::SetContiguous(device, bytes);
}

int forefetch_contiguous_end(int device) { return forefetch::SetContiguous(device, 0); }
