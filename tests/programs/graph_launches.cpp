// Launches of graphs from unusual places, and what has to hold across their pieces.
#include <atomic>
#include <thread>

#include "tests/programs/graphs.h"

namespace sample {
namespace {

// Sets a word of each layer before reading it, so every layer is the end of a memset.
Builder Marking(const Model& model, unsigned mark) {
  Builder builder;
  for (const Buffer layer : model.layers) {
    builder.Add(MemsetOf(layer.Part(0, 1), mark));
    builder.Add(Call(model.sum, layer));
  }
  return builder;
}

cudaStream_t StreamOfSecondCard() {
  Ok(cudaSetDevice(1));
  cudaStream_t stream = NewStream();
  Ok(cudaSetDevice(0));
  return stream;
}

void AnotherContextsStream() {
  const Model model(NewStream());
  cudaStream_t other = StreamOfSecondCard();
  CUgraphExec executable = Consume(Marking(model, 1).graph());
  for (unsigned mark = 2; mark < 5; ++mark) {
    Replay(executable, model.stream, 3);
    Expect(Update(executable, Marking(model, mark).graph()));
    Replay(executable, other);
  }
  model.PrintEveryByte();
}

void NoContext() {
  const Model model(NewStream());
  CUgraphExec executable = Consume(Marking(model, 1).graph());
  Replay(executable, model.stream, 4);
  std::thread([&] { Print(cuGraphLaunch(executable, nullptr)); }).join();
  Replay(executable, model.stream, 4);
  model.PrintEveryByte();
}

void AnotherContextCurrent() {
  const Model model(NewStream(), 2);
  CUgraphExec executable = Consume(CaptureStep(model));
  Ok(cudaSetDevice(1));
  Ok(cudaFree(nullptr));
  Ok(cuGraphLaunch(executable, model.stream));
  // simgpu runs nothing until something waits for it.
  Measure("nodes_run_early", Simulated("graph_nodes_run"));
  Ok(cudaSetDevice(0));
  model.PrintEveryByte();
}

void OwnedByAnUpdate() {
  static std::array<std::atomic<bool>, 2> freed;
  const Model model(NewStream());
  const auto owning = [&](unsigned version) {
    Builder builder = Marking(model, version);
    builder.Add(CUDA_HOST_NODE_PARAMS{
        [](void* flag) { Expect(!*static_cast<std::atomic<bool>*>(flag)); }, &freed[version]});
    CUuserObject object = nullptr;
    Ok(cuUserObjectCreate(
        &object, &freed[version], [](void* flag) { *static_cast<std::atomic<bool>*>(flag) = true; },
        1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    Ok(cuGraphRetainUserObject(builder.graph(), object, 1, CU_GRAPH_USER_OBJECT_MOVE));
    return builder.graph();
  };
  CUgraphExec executable = Consume(owning(0));
  Replay(executable, model.stream, 4);
  Expect(Update(executable, owning(1)));
  Replay(executable, model.stream, 2);
  Ok(cuGraphExecDestroy(executable));
  model.PrintEveryByte();
  Expect(freed[0] && freed[1]);
}

// Each stream stores a pointer, and follows it in its next kernel. The capture interleaves them.
void PointersOnBranches() {
  constexpr std::size_t kBranches = 6;
  const Model model(NewStream(), 3 * kBranches);
  const Buffer tables = NewBuffer(4096, 0, model.stream);
  std::vector<cudaStream_t> streams(kBranches);
  std::ranges::generate(streams, NewStream);
  CUgraphExec executable = Consume(CaptureGraph(model.stream, [&] {
    for (cudaStream_t stream : streams) Order(model.stream, stream);
    for (std::size_t first = 0; first < model.layers.size(); first += kBranches) {
      for (std::size_t i = 0; i < kBranches; ++i)
        Store(tables.Part(2 * i, 2), model.layers[first + i], streams[i]);
      for (std::size_t i = 0; i < kBranches; ++i)
        Follow(model.sum.Part(i, 1), tables.Part(2 * i, 2), streams[i]);
    }
    for (cudaStream_t stream : streams) Order(stream, model.stream);
  }));
  Replay(executable, model.stream, 16);
  model.PrintEveryByte();
}

void BesideACapture() {
  const Model model(NewStream());
  CUgraphExec executable = Consume(Marking(model, 1).graph());
  Replay(executable, model.stream, 4);
  cudaStream_t other = NewStream();
  Ok(cuGraphDestroy(CaptureGraph(other, [&] {
    Stir(model.sum, model.sum, other);
    std::thread([&] {
      Ok(cudaSetDevice(0));
      Ok(cuGraphLaunch(executable, model.stream));
    }).join();
  })));
  model.PrintEveryByte();
}

}  // namespace
}  // namespace sample

int main(int argc, char** argv) {
  return sample::RunScenario(argc, argv,
                             {{"another-contexts-stream", sample::AnotherContextsStream},
                              {"no-context", sample::NoContext},
                              {"another-context-current", sample::AnotherContextCurrent},
                              {"owned-by-an-update", sample::OwnedByAnUpdate},
                              {"pointers-on-branches", sample::PointersOnBranches},
                              {"beside-a-capture", sample::BesideACapture}});
}
