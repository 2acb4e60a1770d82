// Device buffers and the kernels that test programs run on them.
#pragma once

#include <algorithm>
#include <mutex>
#include <source_location>
#include <string>
#include <vector>

#include "tests/simgpu/programs/sample.h"

namespace sample {

inline constexpr std::size_t kMiB = 1 << 20;

inline void Expect(bool holds, std::source_location at = std::source_location::current()) {
  if (!holds) simgpu::Fail("expectation failed at line", std::to_string(at.line()).c_str());
}

inline void Ok(cudaError_t error, std::source_location at = std::source_location::current()) {
  if (error == cudaSuccess) return;
  // Every thread meets a context's error, and only one of them may exit.
  static std::recursive_mutex exiting;
  exiting.lock();
  Check(error, ("CUDA error at line " + std::to_string(at.line())).c_str());
}

struct Buffer {
  Word* data = nullptr;
  std::size_t words = 0;

  std::size_t bytes() const { return words * sizeof(Word); }
  Buffer Part(std::size_t first, std::size_t count) const { return {data + first, count}; }
};

namespace kernels {

// A kernel declares a whole buffer but visits only these words, which keeps long loops quick.
inline constexpr std::size_t kStride = 8191;

template <typename T>
void Sample(simgpu::Gpu& gpu, T* data, std::size_t count, auto visit) {
  std::size_t next = 0;
  gpu.Scan(data, count, [&](std::span<T> words) {
    for (; next < words.size(); next += kStride) visit(words[next]);
    next -= words.size();
  });
}

// Like a GEMM, it is ruinous on host memory, so plans stream its input.
inline void Stir(simgpu::Gpu& gpu, Buffer to, Buffer from) {
  gpu.SetRereads(16);
  Word hash = 0;
  Sample<const Word>(gpu, from.data, from.words, [&](Word word) { hash = Mix(hash + word); });
  Sample(gpu, to.data, to.words, [&](Word& word) { word = Mix(word + hash++); });
  gpu.SetDuration(200'000);
}

inline void Fill(simgpu::Gpu& gpu, Buffer to, Word seed) {
  gpu.Scan(to.data, to.words, [&](std::span<Word> words) {
    Word next = seed;
    for (Word& word : words) word = next += 0x9E3779B97F4A7C15;
    seed = next;
  });
}

inline void HashAll(simgpu::Gpu& gpu, Buffer to, Buffer from) {
  Word& sum = gpu.Write(to.data, 1).front();
  sum = Hash(gpu, from.data, from.words, sum);
}

inline void Store(simgpu::Gpu& gpu, Buffer* table, Buffer entry) {
  gpu.Write(table, 1).front() = entry;
}

// Reads and changes a buffer that its arguments do not name.
inline void Follow(simgpu::Gpu& gpu, Buffer to, const Buffer* table) {
  const Buffer entry = gpu.Read(table, 1).front();
  Stir(gpu, to, entry);
  Stir(gpu, entry, to);
}

inline void Ignore(simgpu::Gpu& /*gpu*/, Word /*word*/) {}

}  // namespace kernels

// Gives a kernel a word that it does not use.
inline void Ignore(Word word, cudaStream_t stream = nullptr) {
  Ok(simgpu::Launch<kernels::Ignore>("ignore", stream, word));
}
inline void Stir(Buffer to, Buffer from, cudaStream_t stream = nullptr) {
  Ok(simgpu::Launch<kernels::Stir>("stir", stream, to, from));
}
inline void Fill(Buffer to, Word seed, cudaStream_t stream = nullptr) {
  Ok(simgpu::Launch<kernels::Fill>("fill", stream, to, Mix(seed + 1)));
}
// Folds every byte of `from` into the first word of `to`.
inline void HashAll(Buffer to, Buffer from, cudaStream_t stream = nullptr) {
  Ok(simgpu::Launch<kernels::HashAll>("hash", stream, to, from));
}
inline void Store(Buffer table, Buffer entry, cudaStream_t stream = nullptr) {
  Ok(simgpu::Launch<kernels::Store>("store", stream, reinterpret_cast<Buffer*>(table.data), entry));
}
inline void Follow(Buffer to, Buffer table, cudaStream_t stream = nullptr) {
  Ok(simgpu::Launch<kernels::Follow>("follow", stream, to, reinterpret_cast<Buffer*>(table.data)));
}

inline Buffer NewBuffer(std::size_t bytes, Word seed, cudaStream_t stream = nullptr) {
  void* memory = nullptr;
  Ok(cudaMalloc(&memory, bytes));
  const Buffer buffer{static_cast<Word*>(memory), bytes / sizeof(Word)};
  Fill(buffer, seed, stream);
  return buffer;
}

inline Buffer NewBufferAsync(std::size_t bytes, Word seed, cudaStream_t stream) {
  void* memory = nullptr;
  Ok(cudaMallocAsync(&memory, bytes, stream));
  const Buffer buffer{static_cast<Word*>(memory), bytes / sizeof(Word)};
  Fill(buffer, seed, stream);
  return buffer;
}

// Copies the buffer to the host and hashes every byte.
inline Word Download(Buffer buffer, cudaStream_t stream = nullptr) {
  std::vector<Word> host(buffer.words);
  Ok(cudaMemcpyAsync(host.data(), buffer.data, buffer.bytes(), cudaMemcpyDeviceToHost, stream));
  Ok(cudaStreamSynchronize(stream));
  Word hash = 0;
  for (const Word word : host) hash = Mix(hash + word);
  return hash;
}

inline void Upload(void* to, const void* from, std::size_t bytes, cudaStream_t stream = nullptr) {
  Ok(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream));
}

inline cudaStream_t NewStream() {
  cudaStream_t stream = nullptr;
  Ok(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

// Makes later work in `second` wait for what `first` has now.
inline void Order(cudaStream_t first, cudaStream_t second) {
  cudaEvent_t event = nullptr;
  Ok(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  Ok(cudaEventRecord(event, first));
  Ok(cudaStreamWaitEvent(second, event));
  Ok(cudaEventDestroy(event));
}

// The graph of what `body` issues to `stream`, which must come to `nodes` nodes.
inline cudaGraphExec_t Capture(cudaStream_t stream, cudaStreamCaptureMode mode, std::size_t nodes,
                               auto body) {
  Ok(cudaStreamBeginCapture(stream, mode));
  body();
  cudaGraph_t graph = nullptr;
  Ok(cudaStreamEndCapture(stream, &graph));
  std::size_t found = 0;
  Ok(cudaGraphGetNodes(graph, nullptr, &found));
  Expect(found == nodes);
  cudaGraphExec_t executable = nullptr;
  Ok(cudaGraphInstantiate(&executable, graph, 0));
  Ok(cudaGraphDestroy(graph));
  return executable;
}

inline void Print(Word word) { std::printf("%016llx\n", static_cast<unsigned long long>(word)); }

}  // namespace sample
