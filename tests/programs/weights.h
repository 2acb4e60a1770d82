// Device buffers that hold something like a model's weights, which forefetch can pack.
#pragma once

#include <cstring>

#include "tests/programs/buffer.h"
#include "tests/simgpu/codec/weights.h"

namespace sample {
namespace kernels {

// Making a word is slow, so they repeat, after a number that no tile's size divides.
inline void FillWeights(simgpu::Gpu& gpu, Buffer to, simgpu::Dtype dtype, Word seed) {
  std::vector<Word> tape(4099);
  simgpu::FillWithWeights(tape, dtype, seed);
  std::size_t next = 0;
  gpu.Scan(to.data, to.words, [&](std::span<Word> words) {
    for (std::size_t count = 0; !words.empty(); words = words.subspan(count)) {
      count = std::min(words.size(), tape.size() - next);
      std::memcpy(words.data(), &tape[next], count * sizeof(Word));
      next = (next + count) % tape.size();
    }
  });
}

}  // namespace kernels

inline void FillWeights(Buffer to, simgpu::Dtype dtype, Word seed, cudaStream_t stream = nullptr) {
  Ok(simgpu::Launch<kernels::FillWeights>("weights", stream, to, dtype, seed));
}

inline Buffer NewWeights(std::size_t bytes, simgpu::Dtype dtype, Word seed,
                         cudaStream_t stream = nullptr) {
  void* memory = nullptr;
  Ok(cudaMalloc(&memory, bytes));
  const Buffer buffer{static_cast<Word*>(memory), bytes / sizeof(Word)};
  FillWeights(buffer, dtype, seed, stream);
  return buffer;
}

}  // namespace sample
