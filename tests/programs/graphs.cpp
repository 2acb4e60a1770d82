// Graphs of every shape, over models that do not fit and models that do.
#include "tests/programs/graphs.h"

namespace sample {
namespace {

void Captured() {
  const Model model(NewStream());
  MeasureAndPrint(model, Consume(CaptureStep(model)));
}

void SourceKept() {
  const Model model(NewStream());
  MeasureAndPrint(model, Instantiate(CaptureStep(model)));
}

// The copy and the memset name layers that streaming may have unmapped.
void CapturedWhileStreaming() {
  const Model model(NewStream());
  model.Run();
  MeasureAndPrint(
      model, Consume(CaptureGraph(model.stream, [&] {
        for (const Buffer layer : model.layers) {
          Ok(cudaMemcpyAsync(layer.data, model.sum.data, 8, cudaMemcpyDefault, model.stream));
          Ok(cudaMemsetAsync(layer.data + 1, 7, 8, model.stream));
          model.Read(layer);
        }
      })));
}

// Ordinary steps run between the making of the nodes and their instantiation.
template <bool kGeneric>
void Built() {
  const Model model(NewStream());
  model.Run();
  Builder builder(kGeneric);
  for (const Buffer layer : model.layers) {
    builder.Add(MemsetOf(layer.Part(0, 4), 3));
    builder.Add(CopyOf(layer.Part(kernels::kStride, 1), model.sum.data));
    builder.Add(Call(model.sum, layer));
  }
  model.Run(3);
  CUgraphExec executable = Consume(builder.graph());
  model.Run(3);
  Ok(cuGraphUpload(executable, model.stream));
  MeasureAndPrint(model, executable);
}

// The nodes are made last first, and the edges afterwards.
void BuiltBackwards() {
  const Model model(NewStream());
  Builder builder;
  CUgraphNode next = nullptr;
  for (std::size_t i = model.layers.size(); i-- > 0;) {
    CUgraphNode node = builder.After({}).Add(Call(model.sum, model.layers[i]));
    if (next != nullptr) Ok(cuGraphAddDependencies_v2(builder.graph(), &node, &next, nullptr, 1));
    next = node;
  }
  MeasureAndPrint(model, Consume(builder.graph()));
}

// As XLA does, it captures library calls into a graph that it builds.
void CapturedIntoBuilt() {
  const Model model(NewStream());
  const std::span layers(model.layers);
  Builder builder;
  CUgraph graph = builder.graph();
  const Nodes first = builder.Read(model.sum, layers.first(7));
  Ok(cuStreamBeginCaptureToGraph(model.stream, graph, &first.back(), nullptr, 1,
                                 CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  for (const Buffer layer : layers.subspan(7)) model.Read(layer);
  Ok(cuStreamEndCapture(model.stream, &graph));
  MeasureAndPrint(model, Consume(graph));
}

void ForksAndJoins() {
  const Model model(NewStream());
  cudaStream_t side = NewStream();
  const Buffer partial = NewBuffer(4096, 99, model.stream);
  MeasureAndPrint(model, Consume(CaptureGraph(model.stream, [&] {
                    for (std::size_t i = 0; i < model.layers.size(); i += 2) {
                      Stir(partial, model.sum, model.stream);
                      Order(model.stream, side);
                      Stir(partial, model.layers[i], side);
                      model.Read(model.layers[i + 1]);
                      Order(side, model.stream);
                      model.Read(partial);
                    }
                  })));
}

void Children() {
  const Model model(NewStream());
  const std::span layers(model.layers);
  Builder grandchild;
  grandchild.Read(model.sum, layers.subspan(4, 4));
  Builder child(true);
  child.Read(model.sum, layers.subspan(2, 2));
  child.Add(grandchild.graph());
  child.Read(model.sum, layers.subspan(8, 2));
  Builder parent;
  parent.Read(model.sum, layers.first(2));
  parent.Add(Builder().graph());
  parent.Add(child.graph());
  parent.AddWith(cuGraphAddEmptyNode);
  parent.Read(model.sum, layers.subspan(10));
  MeasureAndPrint(model, Consume(parent.graph()));
}

// Each writes the first word of a layer, which the layer's kernel reads and then changes.
void CopiesAndMemsets() {
  const Model model(NewStream());
  const std::vector<Buffer>& layers = model.layers;
  const auto at = [&](std::size_t layer) { return AddressOf(layers[layer].data); };
  cudaStream_t stream = model.stream;
  CUDA_MEMCPY3D box = CopyOf(layers[9].Part(0, 16), layers[8].data);
  box.Height = box.Depth = box.dstHeight = 3;
  box.srcHeight = 5;
  box.srcPitch = box.dstPitch = 200 << 10;
  box.srcXInBytes = 8;
  const auto write = [&](std::size_t layer) {
    switch (layer) {
      case 1:
        return cuMemsetD8Async(at(1), 1, 1001, stream);
      case 2:
        return cuMemsetD16Async(at(2), 0x102, 1001, stream);
      case 3:
        return cuMemsetD32Async(at(3), 0x1020304, kMiB / 4 * 3, stream);
      case 4:
        return cuMemsetD2D8Async(at(4), kMiB, 4, 13, 4, stream);
      case 5:
        return cuMemsetD2D16Async(at(5), kMiB, 0x506, 13, 4, stream);
      case 6:
        return cuMemsetD2D32Async(at(6), kMiB, 0x708090A, 13, 4, stream);
      case 9:
        return cuMemcpy3DAsync(&box, stream);
      case 11:
        return cuMemcpyDtoDAsync(at(11), at(10), layers[11].bytes(), stream);
      default:
        return CUDA_SUCCESS;
    }
  };
  MeasureAndPrint(model, Consume(CaptureGraph(stream, [&] {
                    for (std::size_t i = 0; i < layers.size(); ++i) {
                      Ok(write(i));
                      model.Read(layers[i]);
                      Stir(layers[i].Part(0, 1), model.sum, stream);
                    }
                  })));
}

// The sum goes to the host, where a host node changes it, and comes back, in mid-graph.
void HostNodes() {
  const Model model(NewStream());
  const std::span layers(model.layers);
  const Buffer host = NewPinned(1);
  Builder builder;
  builder.Read(model.sum, layers.first(7));
  builder.Add(CopyOf(host, model.sum.data));
  builder.Add(Mixing(host.data));
  builder.Add(CopyOf(layers[7].Part(0, 1), host.data));
  builder.Read(model.sum, layers.subspan(7));
  MeasureAndPrint(model, Consume(builder.graph()));
  Print(*host.data);
}

// Another stream makes an input for the middle of the graph, and takes an output from there.
void EventNodes() {
  const Model model(NewStream());
  cudaStream_t side = NewStream();
  const Buffer input = NewBuffer(4096, 50, side);
  const Buffer output = NewBuffer(4096, 51, model.stream);
  CUevent made = NewEvent();
  CUevent ready = NewEvent();
  CUgraphExec executable = Consume(CaptureGraph(model.stream, [&] {
    for (const Buffer layer : std::span(model.layers).first(7)) model.Read(layer);
    Ok(cuStreamWaitEvent(model.stream, made, CU_EVENT_WAIT_EXTERNAL));
    model.Read(input);
    Stir(output, model.sum, model.stream);
    Ok(cuEventRecordWithFlags(ready, model.stream, CU_EVENT_RECORD_EXTERNAL));
    for (const Buffer layer : std::span(model.layers).subspan(7)) model.Read(layer);
  }));
  int step = 0;
  MeasureReplays([&] {
    Stir(input, input, side);
    Ok(cuEventRecord(made, side));
    Ok(cuGraphLaunch(executable, model.stream));
    Ok(cuStreamWaitEvent(side, ready, 0));
    Stir(input, output, side);
    // Whichever is waited for first runs first, as far as the events allow.
    Ok(cudaStreamSynchronize(++step % 2 == 0 ? side : model.stream));
    Ok(cudaDeviceSynchronize());
  });
  Print(Download(input, side));
  model.PrintEveryByte();
}

void ProgrammaticEdges() {
  const Model model(NewStream());
  CUlaunchAttribute attribute{};
  attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  attribute.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{1, 1, 1, 1, 1, 1, 0, model.stream, &attribute, 1};
  CUfunction stir = StirFunction();
  MeasureAndPrint(
      model, Consume(CaptureGraph(model.stream, [&] {
        for (const Buffer layer : model.layers) {
          Ok(cuLaunchKernelEx(&config, stir, Call(model.sum, layer).arguments.data(), nullptr));
        }
      })));
}

void StirWithGeometry(simgpu::Gpu& gpu, Buffer to, Buffer from) {
  kernels::Stir(gpu, to, from);
  Word& word = gpu.Write(to.data, 1).front();
  const simgpu::Geometry geometry = gpu.geometry();
  for (const simgpu::Dimensions& sizes : {geometry.grid, geometry.cluster}) {
    for (const unsigned size : sizes) word = Mix(word + size);
  }
}

// Runs of kernels long enough for slices, by both kinds of handle and both forms of arguments.
void KernelAttributes() {
  const Model model(NewStream());
  CUfunction function = LoadFunction<StirWithGeometry>("geometry");
  CUlibrary library = nullptr;
  CUkernel kernel = nullptr;
  Ok(cuLibraryLoadData(&library, "image", nullptr, nullptr, 0, nullptr, nullptr, 0));
  Ok(cuLibraryGetKernel(&kernel, library, "geometry"));
  const auto launch = [&](Buffer from, unsigned variant) {
    CUlaunchAttribute cluster{};
    cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim = {1U << variant % 3, 2, 1};
    const CUlaunchConfig config{8, 2, 1 + variant,  32,       1,
                                1, 0, model.stream, &cluster, variant % 5 == 4 ? 0U : 1U};
    std::array buffer{model.sum, from};
    std::size_t size = sizeof buffer;
    std::array<void*, 2> arguments{&buffer[0], &buffer[1]};
    std::array<void*, 5> extra{CU_LAUNCH_PARAM_BUFFER_POINTER, buffer.data(),
                               CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
    const bool packed = variant % 4 >= 2;
    Ok(cuLaunchKernelEx(&config, variant % 2 == 0 ? function : reinterpret_cast<CUfunction>(kernel),
                        packed ? nullptr : arguments.data(), packed ? extra.data() : nullptr));
  };
  MeasureAndPrint(model, Consume(CaptureGraph(model.stream, [&] {
                    unsigned variant = 0;
                    for (const Buffer layer : model.layers) {
                      launch(layer, variant++);
                      for (unsigned i = 0; i < 24; ++i) launch(model.sum.Part(8, 8), i);
                    }
                  })));
}

// Only CUDA's promise that they take turns orders the launches.
void TwoStreams() {
  const Model model(NewStream());
  cudaStream_t other = NewStream();
  CUgraphExec executable = Consume(CaptureStep(model));
  Ok(cudaDeviceSynchronize());
  const auto twice = [&] {
    Ok(cuGraphLaunch(executable, other));
    Replay(executable, model.stream);
  };
  for (int i = 0; i < 8; ++i) twice();
  MeasureAndPrint(model, executable);
}

void Fits() {
  const Model model(NewStream(), 4);
  MeasureAndPrint(model, Consume(CaptureStep(model)));
}

void SmallGraphBesideStreaming() {
  const Model model(NewStream());
  const Buffer small = NewBuffer(kMiB, 77, model.stream);
  Builder builder;
  builder.Add(CopyOf(small.Part(0, 1), model.sum.data));
  builder.Read(model.sum, std::array{small, small});
  CUgraphExec executable = Consume(builder.graph());
  MeasureReplays([&] {
    Ok(cuGraphLaunch(executable, model.stream));
    model.Run(1);
  });
  model.PrintEveryByte();
}

// Forty layers, of which about two are too many for a card of 164 MiB.
void LittleOverflows() {
  const Model model(NewStream(), 40);
  MeasureAndPrint(model, Consume(CaptureGraph(model.stream, [&] {
                    for (const Buffer layer : model.layers) {
                      model.Read(layer);
                      for (int i = 0; i < 7; ++i) model.Read(model.sum.Part(8, 8));
                    }
                  })));
}

// The graph names six layers, and streams for as long as the other eight are in use.
template <bool kCopies>
void FitsAgain() {
  Model model(NewStream());
  const std::span others = std::span(model.layers).subspan(6);
  Builder builder;
  for (const Buffer layer : std::span(model.layers).first(6)) {
    if (kCopies) builder.Add(CopyOf(layer.Part(0, 1), model.sum.data));
    builder.Add(Call(model.sum, layer));
  }
  CUgraphExec executable = Consume(builder.graph());
  for (int step = 0; step < 12; ++step) {
    for (const Buffer layer : others) model.Read(layer);
    Replay(executable, model.stream);
  }
  for (const Buffer layer : others) Ok(cudaFree(layer.data));
  model.layers.resize(6);
  MeasureAndPrint(model, executable);
}

// The graph is launched untouched until a second model arrives.
void Outgrows() {
  const Model model(NewStream(), 7);
  Builder builder;
  builder.Add(MemsetOf(model.layers[0].Part(0, 1), 1));
  builder.Read(model.sum, model.layers);
  CUgraphExec executable = Consume(builder.graph());
  for (int i = 0; i < 3; ++i) Ok(cuGraphLaunch(executable, model.stream));
  const Model second(model.stream, 7);
  MeasureReplays([&] {
    Ok(cuGraphLaunch(executable, model.stream));
    second.Run(1);
  });
  model.PrintEveryByte();
  second.PrintEveryByte();
}

}  // namespace
}  // namespace sample

int main(int argc, char** argv) {
  using namespace sample;  // NOLINT(google-build-using-namespace)
  return RunScenario(argc, argv,
                     {{"captured", Captured},
                      {"source-kept", SourceKept},
                      {"captured-while-streaming", CapturedWhileStreaming},
                      {"built", Built<false>},
                      {"built-generically", Built<true>},
                      {"built-backwards", BuiltBackwards},
                      {"captured-into-built", CapturedIntoBuilt},
                      {"forks-and-joins", ForksAndJoins},
                      {"children", Children},
                      {"copies-and-memsets", CopiesAndMemsets},
                      {"host-nodes", HostNodes},
                      {"event-nodes", EventNodes},
                      {"programmatic-edges", ProgrammaticEdges},
                      {"kernel-attributes", KernelAttributes},
                      {"two-streams", TwoStreams},
                      {"fits", Fits},
                      {"small-graph-beside-streaming", SmallGraphBesideStreaming},
                      {"little-overflows", LittleOverflows},
                      {"fits-again", FitsAgain<false>},
                      {"fits-again-with-copies", FitsAgain<true>},
                      {"outgrows", Outgrows}});
}
