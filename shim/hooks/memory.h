// Handlers for allocation and memory queries.
#pragma once

#include <cstddef>

#include "shim/hooks/call.h"

namespace forefetch::hooks {

inline CUresult Allocate(const Call& call, CUdeviceptr* address, std::size_t size) {
  return runtime::Allocate(address, size, call.driver);
}

CUresult AllocatePitched(const Call& call, CUdeviceptr* address, std::size_t* pitch,
                         std::size_t width, std::size_t height, unsigned element_size);

inline CUresult AllocateAsync(const Call& call, CUdeviceptr* address, std::size_t size,
                              CUstream stream) {
  return runtime::AllocateAsync(address, size, call.Resolve(stream), call.driver);
}

// A pool of host, managed or exportable memory promises what ours cannot give, so its allocations
// stay with the driver. Only the calls that hand out a pool say what kind it is.
CUresult AllocateFromPool(const Call& call, CUdeviceptr* address, std::size_t size,
                          CUmemoryPool pool, CUstream stream);
CUresult CreatePool(const Call& call, CUmemoryPool* pool, const CUmemPoolProps* properties);
CUresult GetPool(const Call& call, CUmemoryPool* pool, const CUmemLocation* location,
                 CUmemAllocationType type);

inline CUresult TrimPool(const Call& call, CUmemoryPool /*pool*/, std::size_t keep) {
  return runtime::TrimPool(keep, call.driver);
}

inline CUresult SetPoolAttribute(const Call& call, CUmemoryPool /*pool*/,
                                 CUmemPool_attribute attribute, const void* value) {
  if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD || value == nullptr) return call.driver();
  return runtime::SetReleaseThreshold(*static_cast<const std::uint64_t*>(value), call.driver);
}

inline CUresult ObserveManaged(const Call& call, CUdeviceptr* address, std::size_t size,
                               unsigned /*flags*/) {
  return runtime::ObserveManaged(address, size, call.driver);
}

CUresult AllocateHost(const Call& call, void** address, std::size_t size, auto... /*flags*/) {
  return runtime::PinHostMemory(address, size, call.driver);
}

inline CUresult RegisterHost(const Call& call, void* address, std::size_t size,
                             unsigned /*flags*/) {
  return runtime::PinHostMemory(&address, size, call.driver);
}

inline CUresult ReleaseHost(const Call& call, void* address) {
  return runtime::UnpinHostMemory(address, call.driver);
}

inline CUresult Free(const Call& call, CUdeviceptr address) {
  return runtime::Free(address, call.driver);
}

inline CUresult FreeAsync(const Call& call, CUdeviceptr address, CUstream stream) {
  return runtime::FreeAsync(address, call.Resolve(stream), call.driver);
}

inline CUresult CreatePhysical(const Call& call, CUmemGenericAllocationHandle* handle,
                               std::size_t size, const CUmemAllocationProp* properties,
                               unsigned long long flags) {
  if (handle == nullptr || properties == nullptr) return call.driver();
  return runtime::CreatePhysical(handle, size, properties, flags);
}

inline CUresult MapPhysical(const Call& call, CUdeviceptr address, std::size_t /*size*/,
                            std::size_t /*offset*/, CUmemGenericAllocationHandle handle,
                            unsigned long long /*flags*/) {
  return runtime::MapPhysical(address, handle, call.driver);
}

inline CUresult UnmapPhysical(const Call& call, CUdeviceptr address, std::size_t size) {
  return runtime::UnmapPhysical(address, size, call.driver);
}

inline CUresult RetainPhysical(const Call& call, const CUmemGenericAllocationHandle* handle,
                               const void* address) {
  return runtime::RetainPhysical(handle, AddressOf(address), call.driver);
}

inline CUresult ReleasePhysical(const Call& call, CUmemGenericAllocationHandle handle) {
  return runtime::ReleasePhysical(handle, call.driver);
}

CUresult ReserveAddresses(const Call& call, CUdeviceptr* address, std::size_t size,
                          auto... /*rest*/) {
  return runtime::ReserveAddresses(address, size, call.driver);
}

CUresult GrantAccess(const Call& call, CUdeviceptr address, auto... /*rest*/) {
  return runtime::GrantAccess(address, call.driver);
}

inline CUresult FreeAddresses(const Call& call, CUdeviceptr address, std::size_t /*size*/) {
  return runtime::FreeAddresses(address, call.driver);
}

inline CUresult GetMemoryInfo(const Call& call, std::size_t* free, std::size_t* total) {
  return runtime::GetMemoryInfo(free, total, call.driver);
}

inline CUresult GetTotalMemory(const Call& call, std::size_t* total, CUdevice /*device*/) {
  return runtime::GetTotalMemory(total, call.driver);
}

inline CUresult GetAddressRange(const Call& call, CUdeviceptr* base, std::size_t* size,
                                CUdeviceptr address) {
  return runtime::GetAddressRange(base, size, address, call.driver);
}

inline CUresult GetPointerAttributes(const Call& call, unsigned count,
                                     const CUpointer_attribute* attributes, void** values,
                                     CUdeviceptr address) {
  if (attributes == nullptr || values == nullptr) return call.driver();
  return runtime::GetPointerAttributes({attributes, count}, values, address, call.driver);
}

inline CUresult GetPointerAttribute(const Call& call, void* value, CUpointer_attribute attribute,
                                    CUdeviceptr address) {
  if (value == nullptr) return call.driver();
  return GetPointerAttributes(call, 1, &attribute, &value, address);
}

}  // namespace forefetch::hooks
