// Loops over more than fits, each with one thing in it that moving data could get wrong.
#include <unistd.h>

#include <atomic>
#include <optional>
#include <random>
#include <thread>

#include "tests/programs/scenario.h"

namespace sample {
namespace {

// Runs `surprise(layer)` on every layer, in an order that no plan predicts, amid a learned loop.
void AmidLoop(auto surprise) {
  const Model model(NewStream());
  model.Run();
  for (std::size_t i = 0; i < model.layers.size(); ++i) {
    surprise(model, model.layers[i * 5 % model.layers.size()]);
    if (i % 4 == 3) model.Run(2);
  }
  model.Run(3);
  model.PrintEveryByte();
  model.Free();
}

void Steady() {
  const Model model;
  model.Run(16);
  model.PrintEveryByte();
  model.Free();
}

void OneWordWrites() {
  AmidLoop([](const Model& model, Buffer layer) {
    Stir(layer.Part(layer.words - 2, 1), model.sum, model.stream);
  });
}

// The second stream falls far behind the first, which does not wait for it.
void TwoStreams() {
  const Model model(NewStream());
  cudaStream_t slow = NewStream();
  const Buffer other = NewBuffer(4096, 99, slow);
  Order(model.stream, slow);
  for (int step = 0; step < 14; ++step) {
    for (const Buffer layer : model.layers) {
      Stir(other, layer, slow);
      model.Read(layer);
    }
    Ok(cudaStreamSynchronize(model.stream));
  }
  Print(Download(other, slow));
  model.PrintEveryByte();
}

void PointersFollowedAtOnce() {
  const Model model;
  const Buffer table = NewBuffer(4096, 0);
  for (int step = 0; step < 14; ++step) {
    for (const Buffer layer : model.layers) {
      Store(table, layer);
      Follow(model.sum, table);
    }
    Ok(cudaDeviceSynchronize());
  }
  model.PrintEveryByte();
}

void PointersFollowedLate() {
  const Model model;
  const Buffer table = NewBuffer(4096, 0);
  const auto entry = [&](std::size_t i) { return table.Part(2 * i, 2); };
  for (std::size_t i = 0; i < model.layers.size(); ++i) Store(entry(i), model.layers[i]);
  model.Run(12);
  for (std::size_t i = 0; i < model.layers.size(); ++i) {
    Follow(model.sum, entry(i));
    if (cudaDeviceSynchronize() == cudaErrorIllegalAddress) _exit(9);
  }
  model.PrintEveryByte();
}

void UnplannedCopies() {
  AmidLoop([](const Model& model, Buffer layer) {
    Print(Download(layer.Part(1000, 1000), model.stream));
    model.Run(1);
    Ok(cudaMemsetAsync(layer.data + 7, 0x33, 4099, model.stream));
    Ok(cudaMemcpyAsync(model.layers[3].data + 5000, layer.data, 8192, cudaMemcpyDefault,
                       model.stream));
  });
}

void PointerQueries() {
  AmidLoop([](const Model&, Buffer layer) {
    const CUdeviceptr inside = AddressOf(layer.data + 12345);
    cudaPointerAttributes attributes{};
    Ok(cudaPointerGetAttributes(&attributes, layer.data + 12345));
    Expect(attributes.type == cudaMemoryTypeDevice && attributes.device == 0 &&
           AddressOf(attributes.devicePointer) == inside && attributes.hostPointer == nullptr);
    CUdeviceptr base = 0;
    std::size_t size = 0;
    Ok(cuMemGetAddressRange(&base, &size, inside));
    Expect(base == AddressOf(layer.data) && size == layer.bytes());
    std::uint64_t id = 0;  // Only the driver can answer this one.
    Ok(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, inside));
  });
}

void UploadedPointers() {
  const Model model;
  const Buffer table = NewBuffer(4096, 0);
  model.Run();
  void* pinned = nullptr;
  Ok(cudaMallocHost(&pinned, 4096));
  std::ranges::copy(model.layers, static_cast<Buffer*>(pinned));
  const std::size_t half = model.layers.size() / 2;
  Upload(table.data, model.layers.data(), half * sizeof(Buffer));
  Ok(cudaMemcpy(table.data + (2 * half), static_cast<Buffer*>(pinned) + half, half * sizeof(Buffer),
                cudaMemcpyDefault));
  model.Run(4);
  for (std::size_t i = 0; i < model.layers.size(); ++i) Follow(model.sum, table.Part(2 * i, 2));
  model.PrintEveryByte();
}

// Captures a whole step while another thread frees, which that thread's relaxed mode allows.
template <cudaStreamCaptureMode kMode>
void CapturedStep() {
  const Model model(NewStream());
  const std::array spares = {NewBuffer(3 * kMiB, 1), NewBuffer(512, 2)};
  model.Run();
  std::uint64_t drains = 0;
  cudaGraphExec_t graph = Capture(model.stream, kMode, model.layers.size(), [&] {
    drains = Summary("drains");
    std::jthread([&] {
      cudaStreamCaptureMode relaxed = cudaStreamCaptureModeRelaxed;
      Ok(cudaThreadExchangeStreamCaptureMode(&relaxed));
      for (const Buffer spare : spares) Ok(cudaFree(spare.data));
      Ok(cudaFree(Allocate(8 * kMiB)));
    }).join();
    for (const Buffer layer : model.layers) model.Read(layer);
    Expect(Summary("drains") == drains);
  });
  for (int step = 0; step < 3; ++step) {
    Ok(cudaGraphLaunch(graph, model.stream));
    model.Run(2);
  }
  model.PrintEveryByte();
  model.Free();
  Expect(Summary("allocated_bytes") == 0);
}

// Global captures begin and end while another thread is in the midst of its launches.
void CapturesBesideLaunches() {
  const Model model(NewStream());
  cudaStream_t stream = NewStream();
  const Buffer small = NewBuffer(4096, 1, stream);
  Stir(small, small, stream);
  std::atomic<bool> done = false;
  std::jthread launcher([&] {
    for (int step = 0; step < 8; ++step) {
      for (const Buffer layer : model.layers) model.Read(layer);
    }
    done = true;
  });
  while (!done) {
    Ok(cudaGraphExecDestroy(Capture(stream, cudaStreamCaptureModeGlobal, 1, [&] {
      usleep(300);
      Stir(small, small, stream);
    })));
    usleep(1500);
  }
  launcher.join();
  model.PrintEveryByte();
}

// Runs `work` while the stream waits for it to end.
void WhileStuck(cudaStream_t stream, auto work) {
  static std::atomic<int> stage = 0;
  const auto wait = [](void*) {
    stage = 1;
    stage.notify_all();
    stage.wait(1);
  };
  Ok(cudaLaunchHostFunc(stream, wait, nullptr));
  const std::jthread runner([&] { Ok(cudaStreamSynchronize(stream)); });
  stage.wait(0);
  work();
  stage = 2;
  stage.notify_all();
}

// The GPU is stuck until the host has allocated more than fits, and launched on it.
void GpuWaitsForHost() {
  const Model first(NewStream(), 6);
  first.Run(1);
  std::optional<Model> second;
  WhileStuck(NewStream(), [&] {
    for (const Buffer layer : second.emplace(NewStream(), 8).layers) second->Read(layer);
    Expect(Summary("drains") == 0);
  });
  second.value().Run(2);
  first.PrintEveryByte();
  second.value().PrintEveryByte();
}

// Nothing can leave the card meanwhile. Full waits for room would outlast the test's time limit.
void GpuWaitsForHostWhileStreaming() {
  const Model first(NewStream(), 40);
  first.Run(1);
  std::optional<Model> second;
  WhileStuck(first.stream, [&] {
    for (const Buffer layer : first.layers) first.Read(layer);
    second.emplace(first.stream, 8);
  });
  first.Run(1);
  first.PrintEveryByte();
  second.value().PrintEveryByte();
}

void OneHugeTensor() {
  const Model model(nullptr, 2);
  const Buffer huge = NewBuffer(80 * kMiB + 8, 7);
  for (int step = 0; step < 6; ++step) {
    model.Run(1);
    Stir(huge, model.sum);
    model.Read(huge);
  }
  Print(Download(huge));
}

// Each is backed by a chunk of its own size, which fits few of the others.
void LargeLayers() {
  const Model model(nullptr, 7,
                    [](Word seed) { return NewBuffer((34 + (seed % 3 * 4)) * kMiB, seed); });
  model.Run();
  for (const Buffer layer : model.layers) Stir(layer.Part(layer.words - 1, 1), model.sum);
  model.Run(2);
  model.PrintEveryByte();
}

// Use runs against allocation order. Later a layer is skipped, and then some are replaced.
void ChangingLoop() {
  Model model;
  std::ranges::shuffle(model.layers, std::mt19937(3));  // NOLINT(cert-msc*)
  const auto expect_replay = [&] {
    model.Run(12);
    const std::uint64_t cycles = Summary("cycles_replayed");
    const std::uint64_t misses = Summary("misses");
    model.Run(4);
    std::fprintf(stderr, "cycles %d misses %d\n",
                 static_cast<int>(Summary("cycles_replayed") - cycles),
                 static_cast<int>(Summary("misses") - misses));
  };
  expect_replay();
  const Buffer skipped = model.layers[6];
  model.layers.erase(model.layers.begin() + 6);
  expect_replay();
  Ok(cudaFree(skipped.data));
  for (const int i : {1, 5, 9, 12}) {
    Ok(cudaFree(model.layers[i].data));
    model.layers[i] = NewBuffer(6 * kMiB, i);
  }
  expect_replay();
  model.PrintEveryByte();
}

// Only the first 64 bytes of a layer count, so that tests may use SIMGPU_HOLLOW.
void SwappedModels() {
  for (int swap = 0; swap < 100; ++swap) {
    const Model model(nullptr, 7, [&](Word) {
      const Buffer layer = BufferAt(AddressOf(Allocate(8 * kMiB)), 8 * kMiB).Part(0, 8);
      Fill(layer, swap);
      return layer;
    });
    model.Run(1);
    model.PrintEveryByte();
    model.Free();
  }
}

// The variable PATTERN is sequential, random or experts, and LAYERS is the model's size.
void Pattern() {
  const std::string_view pattern = std::getenv("PATTERN");
  const Model model(nullptr, std::stoul(std::getenv("LAYERS")));
  std::mt19937 random(1);  // NOLINT(cert-msc*)
  const std::size_t count = model.layers.size();
  for (int step = 0; step < 8; ++step) {
    for (std::size_t i = 0; i < count; ++i) {
      // Of each four layers, the first is shared and one of the others is chosen.
      if (pattern == "experts" && i % 4 > 1) continue;
      const std::size_t expert = i % 4 == 0 ? i : i + (random() % 3);
      model.Read(model.layers[(pattern == "random"    ? random()
                               : pattern == "experts" ? expert
                                                      : i) %
                              count]);
    }
    Stir(model.layers[random() % count], model.sum);
    Ok(cudaDeviceSynchronize());
  }
  model.PrintEveryByte();
}

}  // namespace
}  // namespace sample

int main(int argc, char** argv) {
  using namespace sample;  // NOLINT(google-build-using-namespace)
  return RunScenario(argc, argv,
                     {{"steady", Steady},
                      {"one-word-writes", OneWordWrites},
                      {"two-streams", TwoStreams},
                      {"pointers-followed-at-once", PointersFollowedAtOnce},
                      {"pointers-followed-late", PointersFollowedLate},
                      {"unplanned-copies", UnplannedCopies},
                      {"pointer-queries", PointerQueries},
                      {"uploaded-pointers", UploadedPointers},
                      {"capture-global", CapturedStep<cudaStreamCaptureModeGlobal>},
                      {"capture-thread-local", CapturedStep<cudaStreamCaptureModeThreadLocal>},
                      {"capture-relaxed", CapturedStep<cudaStreamCaptureModeRelaxed>},
                      {"captures-beside-launches", CapturesBesideLaunches},
                      {"gpu-waits-for-host", GpuWaitsForHost},
                      {"gpu-waits-for-host-while-streaming", GpuWaitsForHostWhileStreaming},
                      {"one-huge-tensor", OneHugeTensor},
                      {"large-layers", LargeLayers},
                      {"changing-loop", ChangingLoop},
                      {"swapped-models", SwappedModels},
                      {"pattern", Pattern}});
}
