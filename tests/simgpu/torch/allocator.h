// The stand-in for libc10_cuda.so: a caching allocator for one device, which carves, reuses and
// reports memory as PyTorch's does. Any thread may call it. A CUDA error ends the process.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "tests/simgpu/torch/c10.h"

namespace simgpu {

class CachingAllocator {
 public:
  // The block belongs to `stream`: once it is freed, that stream may have it again at once.
  virtual void* Allocate(std::size_t bytes, cudaStream_t stream) = 0;
  virtual void Free(void* tensor) = 0;
  // Once freed, the block is not reused until `stream` has done what it had by then.
  virtual void RecordStream(void* tensor, cudaStream_t stream) = 0;
  // Gives each wholly free segment to cudaFree, except those of private pools still in use.
  virtual void EmptyCache() = 0;
  // Blocks this large are never split, nor given to smaller requests.
  virtual void SetMaxSplitSize(std::size_t bytes) = 0;

  // For a graph capture: until EndPool, `stream` allocates from the private pool with this
  // positive number. Its memory stays with it until ReleasePool.
  virtual void BeginPool(int pool, cudaStream_t stream) = 0;
  virtual void EndPool(cudaStream_t stream) = 0;
  virtual void ReleasePool(int pool) = 0;

  // Makes a report that nothing need lie behind.
  virtual void Report(void* address, std::int64_t size, c10::Device device) = 0;
  // The reports made, and those that reached libc10.so.
  virtual c10::Tally Said() = 0;
  virtual c10::Tally Heard() = 0;
  // The size of its segments.
  virtual std::size_t Reserved() = 0;

 protected:
  ~CachingAllocator() = default;
};

}  // namespace simgpu

// The process's allocator, which is never destroyed.
extern "C" [[gnu::visibility("default")]] simgpu::CachingAllocator* simgpuCachingAllocator();
