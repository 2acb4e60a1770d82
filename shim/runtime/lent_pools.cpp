#include "shim/runtime/lent_pools.h"

#include "absl/container/flat_hash_set.h"
#include "base/log.h"
#include "shim/runtime/guard.h"
#include "shim/runtime/jax.h"
#include "shim/runtime/process.h"

namespace forefetch {
namespace {

// Thread-safe.
class Starts {
 public:
  void Add(CUdeviceptr address) {
    const absl::MutexLock lock(&mutex_);
    addresses_.insert(address);
  }
  bool Has(CUdeviceptr address) {
    const absl::MutexLock lock(&mutex_);
    return addresses_.contains(address);
  }
  bool Remove(CUdeviceptr address) {
    const absl::MutexLock lock(&mutex_);
    return addresses_.erase(address) > 0;
  }

 private:
  absl::Mutex mutex_;
  absl::flat_hash_set<CUdeviceptr> addresses_ ABSL_GUARDED_BY(mutex_);
};

// A pool's handle and its addresses may be given back in either order.
Starts& Handles() {
  static auto& handles = *new Starts;
  return handles;
}

Starts& Reservations() {
  static auto& reservations = *new Starts;
  return reservations;
}

// The pool that this thread has created, until it has reserved addresses for it.
constinit thread_local Range unreserved;
// It has reserved addresses first, so they are no region's.
constinit thread_local bool reserved_first = false;

CUresult FreePool(CUdeviceptr address) {
  return runtime::Free(address, [] { return CUDA_SUCCESS; });
}

}  // namespace

bool lent_pools::StartsAt(CUdeviceptr address) { return Reservations().Has(address); }

std::optional<CUresult> lent_pools::Create(Device& device, Bytes size,
                                           CUmemGenericAllocationHandle& handle) {
  if (reserved_first || !Jax::Get().WantsPool(size)) return std::nullopt;
  CUdeviceptr address = 0;
  const CUresult result = Jax::Get().AllocatePool(device, size, address);
  if (result != CUDA_SUCCESS) return result;
  Handles().Add(address);
  Reservations().Add(address);
  unreserved = {address, size};
  handle = address;
  return result;
}

std::optional<CUresult> lent_pools::Map(CUdeviceptr address, CUmemGenericAllocationHandle handle) {
  reserved_first = false;
  if (!Handles().Has(handle)) return std::nullopt;
  if (address == handle) return CUDA_SUCCESS;
  FOREFETCH_WARN_ONCE("JAX maps its pool in an unknown way; run it with --exclude xla_cuda_plugin");
  return CUDA_ERROR_NOT_SUPPORTED;
}

std::optional<CUresult> lent_pools::Release(CUmemGenericAllocationHandle handle) {
  if (!Handles().Remove(handle)) return std::nullopt;
  if (unreserved.address != handle) return CUDA_SUCCESS;  // It goes with its addresses.
  unreserved = {};
  Reservations().Remove(handle);
  return FreePool(handle);
}

CUresult runtime::ReserveAddresses(CUdeviceptr* address, std::size_t size,
                                   DriverCall call) noexcept {
  if (address != nullptr && size > 0 && size == unreserved.size) {
    *address = std::exchange(unreserved, {}).address;
    return CUDA_SUCCESS;
  }
  const CUresult result = call();
  if (result == CUDA_SUCCESS && Process::Get() != nullptr)
    Attempt([] { reserved_first = Jax::Get().IsCaller(); });
  return result;
}

CUresult runtime::GrantAccess(CUdeviceptr address, DriverCall call) noexcept {
  return Guarded([&] { return lent_pools::StartsAt(address) ? CUDA_SUCCESS : call(); });
}

CUresult runtime::FreeAddresses(CUdeviceptr address, DriverCall call) noexcept {
  return Guarded([&] { return Reservations().Remove(address) ? FreePool(address) : call(); });
}

}  // namespace forefetch
