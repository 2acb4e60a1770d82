// A stand-in for JAX's CUDA plugin: PJRT's table, and a best-fit allocator that reports nothing.
#pragma once

#include <cstddef>
#include <functional>

namespace simgpu {

// What the table's functions take for a buffer. Destroying or deleting it frees its memory.
struct Array {
  void* data;
  std::size_t size;
  bool ready = true;  // Until then, asking for its address ends the process.
  bool deleted = false;
};

// What they take for an executable.
using Computation = std::function<void()>;

class XlaAllocator {
 public:
  // From the pools, or null. Freed memory is handed out again at once.
  virtual void* Allocate(std::size_t size) = 0;
  virtual void Free(void* address) = 0;
  // From the driver, in the same way as a pool.
  virtual void* AllocateConstant(std::size_t size) = 0;

 protected:
  ~XlaAllocator() = default;
};

}  // namespace simgpu

// The client's option "preallocate", an integer, is 1 by default. With "map" at 0, memory comes
// from cuMemAlloc, as it does in older releases.
extern "C" [[gnu::visibility("default")]] simgpu::XlaAllocator* simgpuXlaAllocator();
