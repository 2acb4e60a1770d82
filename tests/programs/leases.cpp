// Things that hold on to memory or to a context for a while, and calls that only seem to.
#include <atomic>
#include <semaphore>
#include <thread>

#include "tests/programs/measures.h"

namespace sample {
namespace {

CUcontext NewContext() {
  CUcontext context = nullptr;
#if CUDA_VERSION >= 13000
  Ok(cuCtxCreate(&context, nullptr, 0, 0));
#else
  Ok(cuCtxCreate(&context, 0, 0));
#endif
  return context;
}

// Runs `interlude(model)` on a model too large for the card, which must stream afterwards.
void StreamsAfter(auto interlude) {
  const Model model(NewStream());
  interlude(model);
  MeasureSteady(model);
  model.PrintEveryByte();
}

CUgraph CaptureStep(const Model& model) {
  Ok(cudaStreamBeginCapture(model.stream, cudaStreamCaptureModeGlobal));
  for (const Buffer layer : model.layers) model.Read(layer);
  CUgraph graph = nullptr;
  Ok(cudaStreamEndCapture(model.stream, &graph));
  return graph;
}

// The ordinary steps come first, to give streaming the chance to take the graph's memory away. The
// launch is still queued when its graph is gone.
void LaunchAndDestroy(const Model& model, CUgraphExec executable) {
  model.Run();
  Ok(cuGraphLaunch(executable, model.stream));
  Ok(cuGraphExecDestroy(executable));
}

void ExecutableOutlivesGraph() {
  StreamsAfter([](const Model& model) {
    model.Run();
    CUgraph graph = CaptureStep(model);
    std::array<CUgraphExec, 2> executables{};
    for (CUgraphExec& executable : executables) Ok(cuGraphInstantiate(&executable, graph, 0));
    Ok(cuGraphDestroy(graph));
    Ok(cuGraphExecDestroy(executables[0]));
    LaunchAndDestroy(model, executables[1]);
  });
}

void CloneOutlivesGraph() {
  StreamsAfter([](const Model& model) {
    CUgraph graph = CaptureStep(model);
    CUgraph clone = nullptr;
    Ok(cuGraphClone(&clone, graph));
    Ok(cuGraphDestroy(graph));
    model.Run();
    CUgraphExec executable = nullptr;
    CUDA_GRAPH_INSTANTIATE_PARAMS parameters{};
    Ok(cuGraphInstantiateWithParams(&executable, clone, &parameters));
    Ok(cuGraphDestroy(clone));
    LaunchAndDestroy(model, executable);
  });
}

void GraphBuiltByHand() {
  StreamsAfter([](const Model& model) {
    static constexpr simgpu::Kernel kNode = simgpu::Describe<kernels::Stir>("node");
    Expect(simgpuRegisterKernel(&kNode) == 0);
    CUmodule module = nullptr;
    Ok(cuModuleLoadData(&module, "image"));
    CUDA_KERNEL_NODE_PARAMS kernel{};
    Ok(cuModuleGetFunction(&kernel.func, module, kNode.name));
    kernel.gridDimX = kernel.gridDimY = kernel.gridDimZ = 1;
    kernel.blockDimX = kernel.blockDimY = kernel.blockDimZ = 1;
    CUgraph graph = nullptr;
    Ok(cuGraphCreate(&graph, 0));
    CUgraphNode last = nullptr;
    Buffer sum = model.sum;
    for (Buffer layer : model.layers) {
      std::array<void*, 2> arguments{&sum, &layer};
      kernel.kernelParams = arguments.data();
      CUgraphNode before = last;
      Ok(cuGraphAddKernelNode(&last, graph, &before, before == nullptr ? 0 : 1, &kernel));
    }
    CUgraphExec executable = nullptr;
    Ok(cuGraphInstantiate(&executable, graph, 0));
    Ok(cuGraphDestroy(graph));
    LaunchAndDestroy(model, executable);
  });
}

// A capture that fails leaves no graph to destroy.
void FailedCapture() {
  StreamsAfter([](const Model& model) {
    Ok(cudaStreamBeginCapture(model.stream, cudaStreamCaptureModeGlobal));
    for (const Buffer layer : model.layers) model.Read(layer);
    Expect(cudaStreamSynchronize(model.stream) == cudaErrorStreamCaptureUnsupported);
    cudaGraph_t graph = nullptr;
    Expect(cudaStreamEndCapture(model.stream, &graph) == cudaErrorStreamCaptureInvalidated);
  });
}

// What each texture handle shows, which on a GPU only the driver knows.
std::array<Buffer, 2 * Model::kLayers + 1> texels;

void Fetch(simgpu::Gpu& gpu, Buffer to, CUtexObject texture) {
  kernels::Stir(gpu, to, texels.at(texture));
}

// Each layer has two textures, and the first to be destroyed must not release it.
void Textures() {
  StreamsAfter([](const Model& model) {
    const auto create = [](Buffer layer) {
      CUDA_RESOURCE_DESC resource{.resType = CU_RESOURCE_TYPE_LINEAR};
      resource.res.linear = {AddressOf(layer.data), CU_AD_FORMAT_UNSIGNED_INT32, 1, layer.bytes()};
      const CUDA_TEXTURE_DESC sampling{};
      CUtexObject texture = 0;
      Ok(cuTexObjectCreate(&texture, &resource, &sampling, nullptr));
      texels.at(texture) = layer;
      return texture;
    };
    model.Run();
    std::vector<CUtexObject> textures;
    for (const Buffer layer : model.layers) {
      const CUtexObject spare = create(layer);
      textures.push_back(create(layer));
      Ok(cuTexObjectDestroy(spare));
    }
    model.Run();
    for (const CUtexObject texture : textures) {
      Ok(simgpu::Launch<Fetch>("fetch", model.stream, model.sum, texture));
    }
    Ok(cudaStreamSynchronize(model.stream));
    for (const CUtexObject texture : textures) Ok(cuTexObjectDestroy(texture));
  });
}

void NullFunction() {
  StreamsAfter([](const Model& model) {
    Buffer layer = model.layers[0];
    std::array<void*, 1> arguments{&layer};
    std::printf("%d\n", cuLaunchKernel(nullptr, 1, 1, 1, 1, 1, 1, 0, model.stream, arguments.data(),
                                       nullptr));
  });
}

void Ignore(simgpu::Gpu& /*gpu*/, Word /*word*/) {}

// A kernel on another GPU is given numbers that happen to lie just past each layer's end.
void DoubtfulWords() {
  StreamsAfter([](const Model& model) {
    Ok(cudaSetDevice(1));
    const Model other(NewStream(), 1);
    for (const Buffer layer : model.layers) {
      const Word word = AddressOf(layer.data) + layer.bytes() + 65;
      Ok(simgpu::Launch<Ignore>("ignore", other.stream, word));
    }
    other.PrintEveryByte();
    Ok(cudaSetDevice(0));
  });
}

// Contexts come and go while other threads make and destroy streams in the primary one.
void ContextsBesideStreams() {
  const Model model(NewStream());
  model.Run(1);
  {
    std::atomic<int> rounds = 0;
    const auto churn = [&rounds](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        Ok(cudaStreamDestroy(NewStream()));
        ++rounds;
        rounds.notify_all();
      }
    };
    const std::array threads{std::jthread(churn), std::jthread(churn)};
    for (Word life = 0; life < 24; ++life) {
      CUcontext context = NewContext();
      Ok(cudaMemset(Allocate(4096), 1, 4096));
      rounds.wait(rounds);
      Ok(cuCtxDestroy(context));
    }
  }
  model.PrintEveryByte();
}

// Frees made during a capture are put off until its end, which then waits for each context that has
// some. The second of those contexts is destroyed during the wait for the first.
void ContextEndsDuringWait() {
  static std::binary_semaphore waiting{0};
  static std::binary_semaphore destroyed{0};
  const Model model(NewStream(), 2);
  Word* spare = Allocate(4 * kMiB);
  CUcontext context = NewContext();
  Word* foreign = Allocate(4 * kMiB);
  Ok(cuCtxPopCurrent(nullptr));
  const std::jthread destroyer([context] {
    waiting.acquire();
    Ok(cuCtxDestroy(context));
    destroyed.release();
  });
  const auto stall = [](void*) {
    waiting.release();
    // The destruction may rightly wait for this.
    static_cast<void>(destroyed.try_acquire_for(std::chrono::milliseconds(300)));
  };
  cudaStream_t busy = NewStream();
  Ok(cudaDeviceSynchronize());
  Ok(cudaLaunchHostFunc(busy, stall, nullptr));
  cudaGraphExec_t graph = Capture(model.stream, cudaStreamCaptureModeRelaxed, 1, [&] {
    model.Read(model.layers[0]);
    Ok(cuCtxPushCurrent(context));
    Ok(cudaFree(foreign));
    Ok(cuCtxPopCurrent(nullptr));
    Ok(cudaFree(spare));
  });
  Ok(cudaGraphLaunch(graph, model.stream));
  Ok(cudaDeviceSynchronize());
  model.PrintEveryByte();
}

// Prints the result of each kind of copy from freed memory, before and after the card is full.
void CopiesFromFreed() {
  const Buffer target = NewBuffer(4 * kMiB, 1);
  const auto copy_from_freed = [&] {
    for (const std::size_t bytes : {std::size_t{4096}, 4 * kMiB}) {
      const Buffer freed = NewBuffer(bytes, 2);
      Ok(cudaFree(freed.data));
      Word word = 0;
      std::printf("%d ", cudaMemcpy(target.data, freed.data, 4096, cudaMemcpyDeviceToDevice));
      std::printf("%d ", cudaMemcpyAsync(target.data, freed.data, 64, cudaMemcpyDeviceToDevice));
      std::printf("%d ", cudaMemcpy(&word, freed.data, sizeof word, cudaMemcpyDeviceToHost));
    }
  };
  copy_from_freed();
  const Model model;
  model.Run();
  copy_from_freed();
  std::printf("\n");
  model.PrintEveryByte();
}

// Each pair of sizes has one hash, if only 39 bits of it are kept.
void CollidingSizes() {
  Model model;
  for (const std::size_t bytes : {2'333'845, 2'670'965, 4'637'352, 7'123'352}) {
    model.layers.push_back(NewBuffer(bytes, bytes));
  }
  model.Run();
  model.PrintEveryByte();
  model.Free();
}

}  // namespace
}  // namespace sample

int main(int argc, char** argv) {
  using namespace sample;  // NOLINT(google-build-using-namespace)
  return RunScenario(argc, argv,
                     {{"executable-outlives-graph", ExecutableOutlivesGraph},
                      {"clone-outlives-graph", CloneOutlivesGraph},
                      {"graph-built-by-hand", GraphBuiltByHand},
                      {"failed-capture", FailedCapture},
                      {"textures", Textures},
                      {"null-function", NullFunction},
                      {"doubtful-words", DoubtfulWords},
                      {"contexts-beside-streams", ContextsBesideStreams},
                      {"context-ends-during-wait", ContextEndsDuringWait},
                      {"copies-from-freed", CopiesFromFreed},
                      {"colliding-sizes", CollidingSizes}});
}
