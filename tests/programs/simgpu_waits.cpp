// Work that waits for another thread in real time, with no event between them, as it does under the
// pinned engine. Prints the milliseconds that it took. Checks simgpu itself.
#include <cuda.h>

#include <array>
#include <cstdio>
#include <string_view>
#include <thread>

#include "tests/simgpu/programs/sample.h"

namespace {

using sample::Check;
constexpr std::size_t kBytes = 55 * sample::kChunk;  // 2.1 ms on the link, and 25 ms to pin.

void Ok(CUresult result) {
  if (result != CUDA_SUCCESS) simgpu::Fail("driver", "a call failed");
}

void Consume(simgpu::Gpu& gpu, CUdeviceptr data) {
  gpu.Declare(reinterpret_cast<const char*>(data), kBytes, simgpu::Access::kRead);
  gpu.SetDuration(1'000'000);
}

CUdeviceptr Reserve() {
  CUdeviceptr address = 0;
  Ok(cuMemAddressReserve(&address, kBytes, 0, 0, 0));
  return address;
}

void Map(CUdeviceptr address, CUmemGenericAllocationHandle memory) {
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 0},
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  Ok(cuMemMap(address, kBytes, 0, memory, 0));
  Ok(cuMemSetAccess(address, kBytes, &access, 1));
}

void* Pin() {
  void* host = nullptr;
  Check(cudaMallocHost(&host, kBytes), "pin");
  return host;
}

template <typename Work>
float Milliseconds(Work work) {
  std::array<cudaEvent_t, 2> events{};
  for (cudaEvent_t& event : events) Check(cudaEventCreate(&event), "event");
  Check(cudaEventRecord(events[0]), "record");
  work();
  Check(cudaEventRecord(events[1]), "record");
  Check(cudaDeviceSynchronize(), "synchronise");
  float milliseconds = 0;
  Check(cudaEventElapsedTime(&milliseconds, events[0], events[1]), "time");
  return milliseconds;
}

// A kernel of 1 ms reads what another thread fetches, once `head_start` others have been launched.
float FetchAndRead(int head_start) {
  const void* host = Pin();
  const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  std::array<CUmemGenericAllocationHandle, 2> memory{};
  for (auto& handle : memory) Ok(cuMemCreate(&handle, kBytes, &properties, 0));
  const CUdeviceptr resident = Reserve();
  const CUdeviceptr staging = Reserve();
  const CUdeviceptr streamed = Reserve();
  Map(resident, memory[0]);
  Map(staging, memory[1]);
  const auto read = [](CUdeviceptr data) {
    Check(simgpu::Launch<Consume>("consume", nullptr, data), "launch");
  };
  read(resident);
  Check(cudaDeviceSynchronize(), "synchronise");
  return Milliseconds([&] {
    for (int i = 0; i < head_start; ++i) read(resident);
    std::jthread([&] {
      cudaStream_t stream = nullptr;
      Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "stream");
      Ok(cuMemcpyHtoDAsync(staging, host, kBytes, stream));
      Check(cudaStreamSynchronize(stream), "synchronise");
      Map(streamed, memory[1]);
    }).join();
    read(streamed);
  });
}

}  // namespace

int main(int count, char** arguments) {
  const std::string_view scenario = count > 1 ? arguments[1] : "";
  if (scenario == "pin-on-four-threads") {
    sample::Word* word = sample::Allocate(sizeof *word);
    const auto pin_and_upload = [word] {
      Check(cudaMemcpy(word, Pin(), sizeof *word, cudaMemcpyHostToDevice), "upload");
    };
    std::array<std::jthread, 4> threads;
    for (std::jthread& thread : threads) thread = std::jthread(pin_and_upload);
  } else {
    std::printf("%.3f\n", FetchAndRead(scenario == "late-fetch" ? 0 : 3));
  }
}
