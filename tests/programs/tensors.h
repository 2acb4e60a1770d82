// Tensors from the stand-in for PyTorch's allocator.
#pragma once

#include <dlfcn.h>

#include <climits>

#include "tests/programs/scenario.h"
#include "tests/simgpu/torch/allocator.h"

namespace sample {

// Loads it as Python loads PyTorch, so that its symbols stay out of the global scope.
inline simgpu::CachingAllocator& Torch() {
  static simgpu::CachingAllocator* const kAllocator = [] {
    std::array<char, PATH_MAX> self{};
    Expect(realpath("/proc/self/exe", self.data()) != nullptr);
    std::string path = self.data();
    path.replace(path.rfind('/'), std::string::npos, "/../sim/torch/libc10_cuda.so");
    void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
    if (library == nullptr) simgpu::Fail("dlopen", dlerror());
    return reinterpret_cast<decltype(&simgpuCachingAllocator)>(
        dlsym(library, "simgpuCachingAllocator"))();
  }();
  return *kAllocator;
}

inline Buffer EmptyTensor(std::size_t bytes, cudaStream_t stream) {
  return {static_cast<Word*>(Torch().Allocate(bytes, stream)), bytes / sizeof(Word)};
}

inline Buffer NewTensor(std::size_t bytes, Word seed, cudaStream_t stream) {
  const Buffer tensor = EmptyTensor(bytes, stream);
  Fill(tensor, seed, stream);
  return tensor;
}

inline void Drop(Buffer tensor) { Torch().Free(tensor.data); }

// What a loader does first: it leaves one large block in the cache, to be carved up.
inline void WarmUp(std::size_t bytes, cudaStream_t stream) { Drop(EmptyTensor(bytes, stream)); }

// Uses and drops more than a card of 48 MiB holds, so whatever else is there must make room. It has
// a stream, and so memory, of its own, and waits for no other stream.
inline void Squeeze() {
  const Model model(NewStream(), 0);
  std::array<Buffer, 4> tensors;
  for (Buffer& tensor : tensors) tensor = NewTensor(10 * kMiB, 1, model.stream);
  for (const Buffer tensor : tensors) model.Read(tensor);
  Print(Download(model.sum, model.stream));
  for (const Buffer tensor : tensors) Drop(tensor);
}

// Every report must have reached libc10.so once, unchanged.
inline void ExpectReportsPassedOn() {
  Expect(Torch().Said().cuda > 0 && Torch().Said() == Torch().Heard());
}

// Ends a program by needing the room of memory that is dead beyond doubt.
inline void Finish() {
  Ok(cudaDeviceSynchronize());
  Squeeze();
  Ok(cudaDeviceSynchronize());
  ExpectReportsPassedOn();
}

}  // namespace sample
