#include "shim/hooks/memory.h"

#include <set>

#include "base/fork_safe_mutex.h"
#include "base/units.h"

namespace forefetch::hooks {
namespace {

// The texture alignment of every CUDA GPU, which is what the driver pads rows to.
constexpr std::size_t kPitchAlignment = 512;

class SpecialPools {
 public:
  // Handles are reused, so a plain pool replaces a special one that was destroyed.
  void Describe(CUmemoryPool pool, const CUmemPoolProps& properties) {
    const bool plain = properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                       properties.allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
                       properties.handleTypes == CU_MEM_HANDLE_TYPE_NONE;
    const ForkSafeLock lock(&mutex_);
    if (plain) {
      pools_.erase(pool);
    } else {
      pools_.insert(pool);
    }
  }

  bool Contains(CUmemoryPool pool) {
    const ForkSafeLock lock(&mutex_);
    return pools_.contains(pool);
  }

 private:
  ForkSafeMutex mutex_;
  std::set<CUmemoryPool> pools_ ABSL_GUARDED_BY(mutex_);
};

SpecialPools& ProcessSpecialPools() {
  static auto* const pools = new SpecialPools;
  return *pools;
}

}  // namespace

CUresult AllocatePitched(const Call& call, CUdeviceptr* address, std::size_t* pitch,
                         std::size_t width, std::size_t height, unsigned element_size) {
  const std::size_t row = RoundUp(width, kPitchAlignment);
  std::size_t size = 0;
  const bool legal_element = element_size == 4 || element_size == 8 || element_size == 16;
  if (pitch == nullptr || !legal_element || __builtin_mul_overflow(row, height, &size) ||
      size == 0) {
    return call.driver();
  }
  *pitch = row;  // If the request is left to the driver, it writes its own.
  return runtime::Allocate(address, size, call.driver);
}

CUresult AllocateFromPool(const Call& call, CUdeviceptr* address, std::size_t size,
                          CUmemoryPool pool, CUstream stream) {
  if (pool == nullptr || ProcessSpecialPools().Contains(pool))
    return runtime::WithRoom(call.driver);
  return AllocateAsync(call, address, size, stream);
}

CUresult CreatePool(const Call& call, CUmemoryPool* pool, const CUmemPoolProps* properties) {
  const CUresult result = call.driver();
  if (result == CUDA_SUCCESS) ProcessSpecialPools().Describe(*pool, *properties);
  return result;
}

CUresult GetPool(const Call& call, CUmemoryPool* pool, const CUmemLocation* location,
                 CUmemAllocationType type) {
  const CUresult result = call.driver();
  // A device's current pool may be one from CreatePool, which knew more about it.
  if (result == CUDA_SUCCESS && !ProcessSpecialPools().Contains(*pool)) {
    ProcessSpecialPools().Describe(*pool, {.allocType = type, .location = *location});
  }
  return result;
}

}  // namespace forefetch::hooks
