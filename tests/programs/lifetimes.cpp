// Several devices, resets, errors and exits.
#include <unistd.h>

#include <thread>

#include "tests/programs/no_threads.h"
#include "tests/programs/scenario.h"

namespace sample {
namespace {

Model ModelOn(int device, std::size_t layers = Model::kLayers) {
  Ok(cudaSetDevice(device));
  return Model(NewStream(), layers);
}

void TwoDevices() {
  std::array<Word, 2> sums{};
  const auto work = [&](int device) {
    const Model model = ModelOn(device);
    model.Run(10);
    sums.at(device) = Download(model.sum, model.stream);
    model.Free();
  };
  std::jthread other(work, 1);
  work(0);
  other.join();
  for (const Word sum : sums) Print(sum);
}

// Device 1 reads, now and then and without waiting, what device 0 is streaming.
void PeerReads() {
  const Model near = ModelOn(0);
  near.Run();
  const Model far = ModelOn(1, 1);
  Ok(cudaDeviceEnablePeerAccess(0, 0));
  for (std::size_t i = 0; i < near.layers.size(); i += 4) {
    Ok(cudaSetDevice(1));
    far.Read(near.layers[i]);
    Ok(cudaSetDevice(0));
    near.Run(2);
  }
  near.PrintEveryByte();
  Ok(cudaSetDevice(1));
  far.PrintEveryByte();
}

// Device 1's work on device 0's memory is still queued when device 0 fills up, or frees it.
template <bool kFree>
void PeerWorkPending() {
  const Model first = ModelOn(0, 6);
  first.Run(1);
  const Model peer = ModelOn(1, 1);
  Ok(cudaDeviceEnablePeerAccess(0, 0));
  peer.Run(1);
  for (std::size_t i = 0; i < 600; ++i) peer.Read(first.layers[0]);
  // simgpu's own free does not wait for peers.
  if (kFree && Summary("allocations") == 0) Ok(cudaDeviceSynchronize());
  Ok(cudaSetDevice(0));
  if (kFree) first.Free();
  const Model second = ModelOn(0, 8);
  second.Run(1);
  Ok(cudaSetDevice(1));
  peer.PrintEveryByte();
}

// No peer access is enabled, and the stream is not the current device's.
void CopiesBetweenDevices() {
  const Model source = ModelOn(0);
  source.Run();
  const Model destination = ModelOn(1, 1);
  for (const Buffer layer : source.layers) {
    Ok(cudaSetDevice(0));
    Ok(cudaMemcpyAsync(destination.layers[0].data, layer.data, layer.bytes(), cudaMemcpyDefault,
                       destination.stream));
    source.Read(source.layers[0]);
    Ok(cudaSetDevice(1));
    destination.Read(destination.layers[0]);
  }
  destination.PrintEveryByte();
}

void StreamOfAnotherDevice() {
  Ok(cudaSetDevice(1));
  cudaStream_t stream = NewStream();
  Ok(cudaSetDevice(0));
  void* memory = nullptr;
  Ok(cudaMallocAsync(&memory, 4 * kMiB, stream));
  cudaPointerAttributes attributes{};
  Ok(cudaPointerGetAttributes(&attributes, memory));
  std::printf("device %d\n", attributes.device);
  Ok(cudaFreeAsync(memory, stream));
}

void Reset() {
  for (int life = 0; life < 2; ++life) {
    const Model model;
    Ok(cudaFreeAsync(NewBufferAsync(4 * kMiB, 1, nullptr).data, nullptr));
    model.Run();
    model.PrintEveryByte();
    for (const Buffer layer : model.layers) model.Read(layer);
    Ok(cudaDeviceReset());
    Expect(Summary("allocated_bytes") == 0 && Summary("host_bytes") == 0 &&
           Summary("device_bytes") == 0 && Summary("far_bytes") == 0);
    Expect(cudaFree(model.layers[0].data) == cudaErrorInvalidValue);
  }
}

void OwnContext() {
  Ok(cuInit(0));
  for (int life = 0; life < 2; ++life) {
    CUcontext context = nullptr;
#if CUDA_VERSION >= 13000
    Ok(cuCtxCreate(&context, nullptr, 0, 0));
#else
    Ok(cuCtxCreate(&context, 0, 0));
#endif
    const Model model;
    model.Run();
    model.PrintEveryByte();
    Ok(cuCtxDestroy(context));
    Expect(Summary("allocated_bytes") == 0);
  }
}

// Exits with status 7 in mid-loop. A static destructor then uses and frees a model.
void ExitWithLiveThreads() {
  struct Owner {
    const Model* model = nullptr;
    ~Owner() {
      model->PrintEveryByte();
      model->Free();
    }
  };
  static Owner owner;  // Made before CUDA starts, so destroyed after forefetch has stopped.
  owner.model = new Model(NewStream());
  owner.model->Run();
  for (int i = 0; i < 3; ++i) {
    std::thread([stream = NewStream()] {
      while (true) {
        Ok(cudaFree(NewBuffer(3 * kMiB, 1, stream).data));
        usleep(1000);
      }
    }).detach();
  }
  for (const Buffer layer : owner.model->layers) owner.model->Read(layer);
  std::exit(7);
}

// Prints the errors that follow the program's own illegal access.
void OwnFault() {
  const Model model;
  model.Run();
  model.Read(BufferAt(4096, 8));
  std::printf("%d\n", cudaDeviceSynchronize());
  for (const Buffer layer : model.layers) {
    std::printf("%d\n", cudaMemsetAsync(layer.data, 0, 8));
  }
  void* memory = nullptr;
  std::printf("%d\n", cudaMalloc(&memory, 4096 * kMiB));
  std::printf("%d\n", cudaFree(model.layers[0].data));
}

// No thread can start once so many layers have been loaded.
template <Word kLayers>
void NoMoreThreads() {
  const Model model(nullptr, Model::kLayers, [](Word seed) {
    if (seed == kLayers + 1) Expect(ForbidThreads());
    return NewBuffer(Model::kLayerBytes, seed);
  });
  model.Run(14);
  model.PrintEveryByte();
}

// A short life for failure injection. A call that fails is made once more, as a careful program
// might. Ends with a reset, after which nothing may be left.
void Tolerant() {
  const auto twice = [](auto call) {
    if (call() != cudaSuccess) Ok(call());
  };
  cudaStream_t stream = nullptr;
  twice([&] { return cudaStreamCreate(&stream); });
  const auto make = [&](std::size_t bytes, bool in_stream) {
    void* memory = nullptr;
    twice([&] {
      return in_stream ? cudaMallocAsync(&memory, bytes, stream) : cudaMalloc(&memory, bytes);
    });
    const Buffer buffer{static_cast<Word*>(memory), bytes / sizeof(Word)};
    twice([&] { return simgpu::Launch<kernels::Fill>("fill", stream, buffer, bytes); });
    return buffer;
  };
  const auto stir = [&](Buffer to, Buffer from) {
    twice([&] { return simgpu::Launch<kernels::Stir>("stir", stream, to, from); });
  };
  const Buffer sum = make(4096, false);
  std::array<Buffer, 10> layers{};
  for (Buffer& layer : layers) layer = make(2 * kMiB + 8, &layer == &layers.back());
  for (int step = 0; step < 7; ++step) {
    for (const Buffer layer : layers) stir(sum, layer);
    stir(layers.at(step), sum);
    const Buffer scratch = make(512, true);
    stir(sum, scratch);
    cudaFreeAsync(scratch.data, stream);
    twice([&] { return cudaStreamSynchronize(stream); });
  }
  for (const Buffer layer : layers) stir(sum, layer);
  Word result = 0;
  twice([&] { return cudaMemcpy(&result, sum.data, sizeof result, cudaMemcpyDeviceToHost); });
  Print(result);
  for (std::size_t i = 0; i < layers.size(); i += 2) cudaFree(layers.at(i).data);
  Expect(cudaFree(&result) != cudaSuccess);
  twice(cudaDeviceReset);
}

}  // namespace
}  // namespace sample

int main(int argc, char** argv) {
  using namespace sample;  // NOLINT(google-build-using-namespace)
  return RunScenario(argc, argv,
                     {{"two-devices", TwoDevices},
                      {"peer-reads", PeerReads},
                      {"peer-work-pending", PeerWorkPending<false>},
                      {"peer-work-pending-at-free", PeerWorkPending<true>},
                      {"copies-between-devices", CopiesBetweenDevices},
                      {"stream-of-another-device", StreamOfAnotherDevice},
                      {"reset", Reset},
                      {"own-context", OwnContext},
                      {"exit-with-live-threads", ExitWithLiveThreads},
                      {"own-fault", OwnFault},
                      {"no-threads", NoMoreThreads<0>},
                      {"no-thread-to-learn", NoMoreThreads<12>},
                      {"tolerant", Tolerant}});
}
