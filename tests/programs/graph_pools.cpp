// Graphs that share a private pool of PyTorch's allocator. Replays report nothing to forefetch, and
// use blocks that the allocator calls free.
#include <random>

#include "tests/programs/graphs.h"
#include "tests/programs/tensors.h"

namespace sample {
namespace {

constexpr int kPool = 1;

Model ModelOfTensors(std::size_t layers, std::size_t layer_bytes) {
  cudaStream_t stream = NewStream();
  return {stream, layers, [=](Word seed) { return NewTensor(layer_bytes, seed, stream); }};
}

CUgraphExec CaptureInPool(cudaStream_t stream, auto body) {
  return Consume(CaptureGraph(stream, [&] {
    Torch().BeginPool(kPool, stream);
    body();
    Torch().EndPool(stream);
  }));
}

// Each layer's output is a new tensor, of a size that varies, and frees the one before.
Buffer Forward(const Model& model, std::span<const Buffer> layers, std::size_t bytes,
               std::span<const Buffer> caches = {}) {
  Buffer hidden = NewTensor(bytes, 1, model.stream);
  Stir(hidden, model.sum, model.stream);
  std::size_t turn = 0;
  for (const Buffer layer : layers) {
    const Buffer next = NewTensor(bytes + ++turn % 3 * (bytes / 4), 2, model.stream);
    Stir(next, hidden, model.stream);
    Stir(next, layer, model.stream);
    if (!caches.empty()) {
      Stir(next, caches[turn - 1], model.stream);
      Stir(caches[turn - 1], next, model.stream);
    }
    Drop(std::exchange(hidden, next));
  }
  return hidden;
}

// Each graph leaves a tensor for the next, which frees it while it is being captured.
void SharedPool() {
  const Model model = ModelOfTensors(12, 10 * kMiB);
  const std::span layers(model.layers);
  std::vector<CUgraphExec> graphs;
  graphs.reserve(3);
  Buffer carried;
  for (std::size_t i = 0; i < 3; ++i) {
    graphs.push_back(CaptureInPool(model.stream, [&] {
      if (i > 0) {
        HashAll(model.sum, carried, model.stream);
        Drop(carried);
      }
      carried = Forward(model, layers.subspan(4 * i, 4), (4 - i) * kMiB);
    }));
  }
  MeasureReplays([&] {
    for (CUgraphExec graph : graphs) Ok(cuGraphLaunch(graph, model.stream));
    HashAll(model.sum, carried, model.stream);
    Ok(cudaStreamSynchronize(model.stream));
  });
  // All else needs the room while a freed block holds what the next graph will read.
  for (CUgraphExec graph : graphs) {
    Replay(graph, model.stream);
    model.Run(2);
  }
  HashAll(model.sum, carried, model.stream);
  for (CUgraphExec graph : graphs) Ok(cuGraphExecDestroy(graph));
  Drop(carried);
  Torch().ReleasePool(kPool);
  model.PrintEveryByte();
  Finish();
}

// vLLM's start: load the weights, run once to find the activations' peak, give the cache what is
// left of nine tenths of the memory, and capture each batch size, largest first, into one pool.
// It refuses to start without room for its longest request.
void Server() {
  constexpr std::size_t kNeeded = 256 << 10;  // Of each layer's cache.
  constexpr std::size_t kMost = 3 * kMiB;
  constexpr std::size_t kRowBytes = 256 << 10;
  const Model model = ModelOfTensors(12, 10 * kMiB);
  Drop(Forward(model, model.layers, 12 * kRowBytes));
  Ok(cudaDeviceSynchronize());
  std::size_t free = 0;
  std::size_t total = 0;
  Ok(cuMemGetInfo(&free, &total));
  const std::size_t spare = free - std::min(free, total / 10);
  const std::size_t each = std::min(spare / model.layers.size() / kNeeded * kNeeded, kMost);
  Measure("cache_bytes", each * model.layers.size());
  if (each < kNeeded) simgpu::Fail("server", "no memory is left for the cache");
  Torch().EmptyCache();
  // Requests use only the first blocks, so the output does not depend on how many there are.
  std::vector<Buffer> caches(model.layers.size());
  for (Buffer& cache : caches) {
    cache = NewTensor(each, 7, model.stream).Part(0, kNeeded / sizeof(Word));
  }
  const Buffer request = NewPinned(1);

  std::vector<CUgraphExec> graphs;
  for (const std::size_t batch : {12, 10, 8, 6, 4, 3, 2, 1}) {
    graphs.push_back(CaptureInPool(model.stream, [&] {
      Upload(model.sum.data + 1, request.data, request.bytes(), model.stream);
      model.Read(model.sum.Part(1, 1));
      const Buffer output = Forward(model, model.layers, batch * kRowBytes, caches);
      model.Read(output);
      Drop(output);
    }));
  }
  std::mt19937_64 random(1);
  const auto serve = [&] {
    *request.data = random();
    Replay(graphs[random() % graphs.size()], model.stream);
  };
  for (int i = 0; i < 10; ++i) serve();
  MeasureReplays(serve);
  for (const Buffer cache : caches) HashAll(model.sum, cache, model.stream);
  model.PrintEveryByte();
}

}  // namespace
}  // namespace sample

int main(int argc, char** argv) {
  using namespace sample;  // NOLINT(google-build-using-namespace)
  return RunScenario(argc, argv, {{"shared-pool", SharedPool}, {"server", Server}});
}
