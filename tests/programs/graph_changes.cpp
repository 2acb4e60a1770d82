// Executables that are changed or destroyed while they stream.
#include <atomic>

#include "tests/programs/graphs.h"

namespace sample {
namespace {

constexpr int kLaps = Model::kStepsToLearn;

// The layers, from `first` on and round to the start.
std::vector<Buffer> Rotated(const Model& model, std::size_t first) {
  std::vector<Buffer> layers = model.layers;
  std::rotate(layers.begin(), layers.begin() + first % layers.size(), layers.end());
  return layers;
}

// Each layer's kernel is followed by enough small ones for a slice.
CUgraph LongStep(const Model& model, std::size_t first, Nodes* nodes = nullptr) {
  Builder builder;
  for (const Buffer layer : Rotated(model, first)) {
    const std::vector small(20, model.sum.Part(8 + first, 1));
    CUgraphNode reader = builder.Add(Call(model.sum, layer));
    const Nodes rest = builder.Read(model.sum, small);
    if (nodes != nullptr) nodes->insert(nodes->end(), {reader, rest[10]});
  }
  return builder.graph();
}

void Updated() {
  const Model model(NewStream());
  CUgraphExec executable = Consume(LongStep(model, 0));
  Replay(executable, model.stream, kLaps);
  Expect(Update(executable, LongStep(model, 5)));
  MeasureAndPrint(model, executable);
}

void UpdateRefused() {
  const Model model(NewStream());
  CUgraphExec executable = Consume(CaptureStep(model));
  Replay(executable, model.stream, kLaps);
  // As many nodes, but with no edges.
  Builder builder;
  for (const Buffer layer : Rotated(model, 3)) builder.After({}).Add(Call(layer, model.sum));
  Expect(!Update(executable, builder.graph()));
  Expect(!Update(executable, LongStep(model, 0)));
  MeasureAndPrint(model, executable);
}

// As llama.cpp: it captures each step anew, and instantiates only if the update is refused.
void UpdatedEveryStep() {
  const Model model(NewStream());
  CUgraphExec executable = nullptr;
  std::size_t token = 0;
  MeasureReplays([&] {
    const auto capture = [&] {
      return CaptureGraph(model.stream, [&] {
        for (const Buffer layer : model.layers) {
          Ok(cudaMemcpyAsync(layer.data + token, model.sum.data, 8, cudaMemcpyDefault,
                             model.stream));
          model.Read(layer);
        }
      });
    };
    if (executable != nullptr && !Update(executable, capture())) {
      Ok(cuGraphExecDestroy(std::exchange(executable, nullptr)));
    }
    if (executable == nullptr) executable = Consume(capture());
    ++token;
    Replay(executable, model.stream);
  });
  model.PrintEveryByte();
}

// Two branches of seven layers and a join. Returns the nodes of the first branch.
Nodes TwoBranches(Builder& builder, const Model& model, Buffer partial, std::size_t first,
                  bool backwards) {
  const std::vector<Buffer> layers = Rotated(model, first);
  std::array<Nodes, 2> branches;
  for (const std::size_t i : {backwards ? 1 : 0, backwards ? 0 : 1}) {
    branches[i] =
        builder.After({}).Read(i == 0 ? model.sum : partial, std::span(layers).subspan(7 * i, 7));
  }
  builder.After({branches[0].back(), branches[1].back()}).Add(Call(model.sum, partial));
  return branches[0];
}

// Handles name nodes of the first graph, which the update paired by edges and not by age.
void UpdatedInAnotherOrderThenSet() {
  const Model model(NewStream());
  const Buffer partial = NewBuffer(4096, 99, model.stream);
  Builder original;
  const Nodes nodes = TwoBranches(original, model, partial, 0, false);
  CUgraphExec executable = Instantiate(original.graph());
  Ok(cuGraphNodeSetEnabled(executable, nodes[4], 0));
  Replay(executable, model.stream, kLaps);
  Builder other;
  TwoBranches(other, model, partial, 2, true);
  Expect(Update(executable, other.graph()));
  Replay(executable, model.stream, 2);
  Setter{executable, false}.Set(nodes[1], Call(model.sum, model.layers[3].Part(1, 1 << 18)));
  Replay(executable, model.stream, 2);
  Ok(cuGraphNodeSetEnabled(executable, nodes[4], 1));
  MeasureAndPrint(model, executable);
}

template <bool kGeneric>
void KernelsSet() {
  const Model model(NewStream());
  Nodes nodes;
  const Setter setter{Instantiate(LongStep(model, 0, &nodes)), kGeneric};
  Replay(setter.executable, model.stream, 2 * kLaps);
  const std::vector<Buffer> layers = Rotated(model, 9);
  for (std::size_t i = 0; i < layers.size(); ++i) {
    setter.Set(nodes[2 * i], Call(model.sum, layers[i]));
    setter.Set(nodes[2 * i + 1], Call(model.sum, model.sum.Part(100 + i, 1)));
    Ok(cuGraphLaunch(setter.executable, model.stream));
  }
  MeasureAndPrint(model, setter.executable);
}

// The nodes come to name each layer in turn, wherever it is by then.
template <bool kGeneric>
void TransfersSet() {
  const Model model(NewStream());
  Builder builder;
  CUgraphNode copy = builder.Add(CopyOf(model.layers[0].Part(0, 1), model.sum.data));
  CUgraphNode set = builder.Add(MemsetOf(model.layers[1].Part(0, 1), 1));
  builder.Read(model.sum, model.layers);
  const Setter setter{Instantiate(builder.graph()), kGeneric};
  for (unsigned step = 0; step < 2 * Model::kLayers; ++step) {
    const std::vector<Buffer> layers = Rotated(model, 3 * step);
    setter.Set(copy, CopyOf(layers[0].Part(0, 1), layers[5].data + step));
    setter.Set(set, MemsetOf(layers[1].Part(0, 1), step));
    Ok(cuGraphLaunch(setter.executable, model.stream));
    if (step % 2 == 0) Ok(cudaStreamSynchronize(model.stream));
  }
  MeasureAndPrint(model, setter.executable);
}

// The node's old memory never moves, and its new memory may be anywhere.
void TransferSetToStreamedMemory() {
  const Model model(NewStream());
  for (int lap = 0; lap < 2; ++lap) {
    for (const Buffer layer : model.layers) {
      Builder builder;
      CUgraphNode set = builder.Add(MemsetOf(model.sum.Part(1, 1), 1));
      CUgraphExec executable = Instantiate(builder.graph());
      Setter{executable, false}.Set(set, MemsetOf(layer.Part(0, 1), 2 + lap));
      Ok(cuGraphLaunch(executable, model.stream));
      Ok(cuGraphExecDestroy(executable));
      Ok(cuGraphDestroy(builder.graph()));
    }
    model.Run();
  }
  MeasureAndPrint(model, Consume(CaptureStep(model)));
}

template <bool kGeneric>
void HostAndChildSet() {
  static std::array<Word, 2> words{};
  const Model model(NewStream());
  const auto child = [&](std::size_t first) {
    Builder builder;
    builder.Add(MemsetOf(model.layers[first].Part(0, 1), first));
    builder.Read(model.sum, Rotated(model, first));
    return builder.graph();
  };
  Builder builder;
  CUgraphNode host = builder.Add(Mixing(&words[0]));
  CUgraphNode parent = builder.Add(child(0));
  const Setter setter{Instantiate(builder.graph()), kGeneric};
  for (std::size_t first = 1; first < Model::kLayers; first += 3) {
    Replay(setter.executable, model.stream, 3);
    setter.Set(parent, child(first));
  }
  setter.Set(host, Mixing(&words[1]));
  Replay(setter.executable, model.stream);

  CUgraph embedded = nullptr;
  Nodes nested(2);
  std::size_t count = nested.size();
  Ok(cuGraphChildGraphNodeGetGraph(parent, &embedded));
  Ok(cuGraphGetNodes(embedded, nested.data(), &count));
  setter.Set(nested[1], Call(model.sum, model.layers.back().Part(5, 1 << 18)));
  MeasureAndPrint(model, setter.executable);
  for (const Word word : words) Print(word);
}

template <bool kGeneric>
void EventsSet() {
  const Model model(NewStream());
  cudaStream_t side = NewStream();
  const Buffer mail = NewBuffer(4096, 50, side);
  Builder builder;
  CUgraphNode wait = builder.AddWith(cuGraphAddEventWaitNode, NewEvent());
  builder.Add(Call(model.sum, mail));
  builder.Read(model.sum, model.layers);
  CUgraphNode record = builder.AddWith(cuGraphAddEventRecordNode, NewEvent());
  const Setter setter{Instantiate(builder.graph()), kGeneric};
  int step = 0;
  MeasureReplays([&] {
    CUgraphNodeParams in = Generic(CU_GRAPH_NODE_TYPE_WAIT_EVENT);
    CUgraphNodeParams out = Generic(CU_GRAPH_NODE_TYPE_EVENT_RECORD);
    CUevent made = in.eventWait.event = NewEvent();
    CUevent done = out.eventRecord.event = NewEvent();
    setter.Either(wait, in, cuGraphExecEventWaitNodeSetEvent, made);
    setter.Either(record, out, cuGraphExecEventRecordNodeSetEvent, done);
    Stir(mail, mail, side);
    Ok(cuEventRecord(made, side));
    Ok(cuGraphLaunch(setter.executable, model.stream));
    Ok(cuStreamWaitEvent(side, done, 0));
    Stir(mail, model.sum, side);
    Ok(cudaStreamSynchronize(++step % 2 == 0 ? side : model.stream));
    Ok(cudaDeviceSynchronize());
  });
  Print(Download(mail, side));
  model.PrintEveryByte();
}

// A change to the source graph reaches later executables, and no earlier one.
void SourceSet() {
  const Model model(NewStream());
  Builder builder;
  CUgraphNode copy = builder.Add(CopyOf(model.sum.Part(1, 1), model.sum.data));
  CUgraphNode set = builder.Add(MemsetOf(model.sum.Part(2, 1), 1));
  const Nodes kernels = builder.Read(model.sum, model.layers);
  CUgraphExec earlier = Instantiate(builder.graph());
  Replay(earlier, model.stream, kLaps);
  for (std::size_t i = 0; i < Model::kLayers; ++i) {
    const std::vector<Buffer> layers = Rotated(model, i);
    const CUDA_MEMCPY3D copying = CopyOf(layers[0].Part(0, 1), model.sum.data);
    const CUDA_MEMSET_NODE_PARAMS setting = MemsetOf(layers[1].Part(0, 1), 9);
    Ok(cuGraphMemcpyNodeSetParams(copy, &copying));
    Ok(cuGraphMemsetNodeSetParams(set, &setting));
    Ok(cuGraphKernelNodeSetParams(kernels[i], Call(model.sum, layers[4]).get()));
  }
  Replay(earlier, model.stream, 2);
  Ok(cuGraphExecDestroy(earlier));
  MeasureAndPrint(model, Consume(builder.graph()));
}

void DisabledNodes() {
  const Model model(NewStream());
  Nodes nodes;
  CUgraph graph = LongStep(model, 0, &nodes);
  Builder builder(graph);
  const Buffer extra = NewBuffer(4 * kMiB, 70, model.stream);
  nodes.push_back(builder.Add(MemsetOf(extra.Part(0, 1), 5)));
  nodes.push_back(builder.Add(CopyOf(extra.Part(1, 1), model.sum.data + 300)));
  CUgraphExec executable = Instantiate(graph);
  const auto enable = [&](std::size_t first, unsigned enabled) {
    for (std::size_t i = first; i < nodes.size(); i += 3) {
      Ok(cuGraphNodeSetEnabled(executable, nodes[i], enabled));
    }
  };
  for (std::size_t first = 0; first < 3; ++first) {
    enable(first, 0);
    Fill(extra, first, model.stream);
    Replay(executable, model.stream, kLaps);
    HashAll(model.sum, extra, model.stream);
    enable(first, 1);
  }
  for (CUgraphNode node : std::span(nodes).last(2)) Ok(cuGraphNodeSetEnabled(executable, node, 0));
  Ok(cudaFree(extra.data));
  MeasureAndPrint(model, executable);
}

// A user object that a host node at the end of its graph needs.
struct Guest {
  CUgraph Graph(const Model& model, std::size_t first) {
    Builder builder;
    builder.Read(model.sum, Rotated(model, first));
    builder.Add(CUDA_HOST_NODE_PARAMS{Visit, this});
    CUuserObject object = nullptr;
    Ok(cuUserObjectCreate(&object, this, Leave, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    Ok(cuGraphRetainUserObject(builder.graph(), object, 1, CU_GRAPH_USER_OBJECT_MOVE));
    return builder.graph();
  }
  static void Visit(void* self) {
    auto& guest = *static_cast<Guest*>(self);
    if (!guest.gone) ++guest.visits;
  }
  static void Leave(void* self) { static_cast<Guest*>(self)->gone = true; }

  std::atomic<int> visits = 0;
  std::atomic<bool> gone = false;
};

void ChangedUnderWay() {
  static std::array<Guest, 2> guests;
  const Model model(NewStream());
  CUgraphExec executable = Consume(guests[0].Graph(model, 0));
  Replay(executable, model.stream, kLaps);
  Ok(cuGraphLaunch(executable, model.stream));
  Expect(Update(executable, guests[1].Graph(model, 6)));
  MeasureReplays([&] { Replay(executable, model.stream); });
  Expect(guests[0].gone && !guests[1].gone);
  Ok(cuGraphLaunch(executable, model.stream));
  Ok(cuGraphExecDestroy(executable));
  model.PrintEveryByte();
  Expect(guests[1].gone);
  for (const Guest& guest : guests) Print(guest.visits);
}

}  // namespace
}  // namespace sample

int main(int argc, char** argv) {
  using namespace sample;  // NOLINT(google-build-using-namespace)
  return RunScenario(argc, argv,
                     {{"updated", Updated},
                      {"update-refused", UpdateRefused},
                      {"updated-every-step", UpdatedEveryStep},
                      {"updated-in-another-order-then-set", UpdatedInAnotherOrderThenSet},
                      {"kernels-set", KernelsSet<false>},
                      {"kernels-set-generically", KernelsSet<true>},
                      {"transfers-set", TransfersSet<false>},
                      {"transfers-set-generically", TransfersSet<true>},
                      {"transfer-set-to-streamed-memory", TransferSetToStreamedMemory},
                      {"host-and-child-set", HostAndChildSet<false>},
                      {"host-and-child-set-generically", HostAndChildSet<true>},
                      {"events-set", EventsSet<false>},
                      {"events-set-generically", EventsSet<true>},
                      {"source-set", SourceSet},
                      {"disabled-nodes", DisabledNodes},
                      {"changed-under-way", ChangedUnderWay}});
}
