// Graphs that cannot be cut, over a model that does not fit.
#include "tests/programs/graphs.h"

namespace sample {
namespace {

// Ordinary steps give streaming the chance to take the graph's memory away, before it is built and
// between its launches. The last launch is still queued when the executable goes.
void RunsWhole(auto build, unsigned long long flags = 0) {
  const Model model(NewStream());
  model.Run();
  CUgraphExec executable = Consume(build(model), flags);
  for (int i = 0; i < 2; ++i) {
    Replay(executable, model.stream);
    model.Run(3);
  }
  Ok(cuGraphLaunch(executable, model.stream));
  Ok(cuGraphExecDestroy(executable));
  MeasureSteady(model);
  model.PrintEveryByte();
}

// True twice in every three calls. `handle.words` carries the handle.
void Decide(simgpu::Gpu& gpu, Buffer counter, Buffer handle) {
  gpu.SetConditional(handle.words, ++gpu.Write(counter.data, 1).front() % 3 != 0 ? 1 : 0);
}

// Only the body names the layers.
template <CUgraphConditionalNodeType kType>
void Conditional() {
  RunsWhole([](const Model& model) {
    Builder builder;
    CUgraphConditionalHandle handle = 0;
    Ok(cuGraphConditionalHandleCreate(&handle, builder.graph(), CurrentContext(), 1,
                                      CU_GRAPH_COND_ASSIGN_DEFAULT));
    const Call decide(model.sum.Part(1, 1), {nullptr, handle}, LoadFunction<Decide>("decide"));
    if (kType == CU_GRAPH_COND_TYPE_IF) builder.Add(decide);
    CUgraphNodeParams parameters = Generic(CU_GRAPH_NODE_TYPE_CONDITIONAL);
    parameters.conditional = {handle, kType, 1, nullptr, CurrentContext()};
    builder.AddGeneric(parameters);
    Builder body(parameters.conditional.phGraph_out[0]);
    body.Add(CopyOf(model.layers.back().Part(0, 1), model.sum.data));
    body.Read(model.sum, model.layers);
    if (kType == CU_GRAPH_COND_TYPE_WHILE) body.Add(decide);
    return builder.graph();
  });
}

void MemoryNodes() {
  RunsWhole([](const Model& model) {
    Builder builder;
    CUDA_MEM_ALLOC_NODE_PARAMS allocation{};
    allocation.poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    allocation.poolProps.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
    allocation.bytesize = 4096;
    builder.AddWith(cuGraphAddMemAllocNode, &allocation);
    const Buffer scratch = BufferAt(allocation.dptr, allocation.bytesize);
    builder.Add(MemsetOf(scratch, 1));
    builder.Read(scratch, model.layers);
    builder.Add(Call(model.sum, scratch));
    builder.AddWith(cuGraphAddMemFreeNode, allocation.dptr);
    return builder.graph();
  });
}

void CapturedAllocation() {
  RunsWhole([](const Model& model) {
    return CaptureGraph(model.stream, [&] {
      const Buffer scratch = NewBufferAsync(4096, 5, model.stream);
      for (const Buffer layer : model.layers) Stir(scratch, layer, model.stream);
      model.Read(scratch);
      Ok(cudaFreeAsync(scratch.data, model.stream));
    });
  });
}

// Only the writes name the layers.
void StreamWrites() {
  RunsWhole([](const Model& model) {
    std::vector<CUstreamBatchMemOpParams> writes;
    for (const Buffer layer : model.layers) {
      auto& write = writes.emplace_back().writeValue;
      write.operation = CU_STREAM_MEM_OP_WRITE_VALUE_64;
      write.address = AddressOf(layer.data);
      write.value64 = writes.size();
    }
    const CUDA_BATCH_MEM_OP_NODE_PARAMS batch{
        CurrentContext(), static_cast<unsigned>(writes.size()), writes.data(), 0};
    Builder builder;
    builder.AddWith(cuGraphAddBatchMemOpNode, &batch);
    return builder.graph();
  });
}

void DeviceUpdatable() {
  RunsWhole([](const Model& model) {
    Builder builder;
    CUlaunchAttributeValue value{};
    value.deviceUpdatableKernelNode.deviceUpdatable = 1;
    Ok(cuGraphKernelNodeSetAttribute(builder.Read(model.sum, model.layers)[3],
                                     CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE, &value));
    return builder.graph();
  });
}

void DeviceLaunch() { RunsWhole(CaptureStep, CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH); }

// The second card works on memory of its own, which the graph then copies to the first.
void SeveralContexts() {
  RunsWhole([](const Model& model) {
    Builder builder;
    builder.Read(model.sum, model.layers);
    Ok(cudaSetDevice(1));
    const Buffer remote = NewBuffer(4096, 60);
    Ok(cudaDeviceSynchronize());
    builder.Add(Call(remote, remote, LoadFunction<kernels::Stir>("stir_remote")));
    Ok(cudaSetDevice(0));
    builder.Add(CopyOf(model.layers[0].Part(0, 1), remote.data));
    return builder.graph();
  });
}

void PageableCopies() {
  static Word pageable = 0;
  RunsWhole([](const Model& model) {
    Builder builder;
    builder.Read(model.sum, model.layers);
    builder.Add(CopyOf({&pageable, 1}, model.sum.data));
    builder.Add(CopyOf(model.layers[7].Part(0, 1), &pageable));
    return builder.graph();
  });
}

// Any of its kernels may be the one that launches the other.
void DeviceLauncher() {
  RunsWhole([](const Model& model) {
    Builder launched;
    launched.Add(Call(model.sum, model.sum));
    Consume(launched.graph(), CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH);
    return CaptureStep(model);
  });
}

}  // namespace
}  // namespace sample

int main(int argc, char** argv) {
  using namespace sample;  // NOLINT(google-build-using-namespace)
  return RunScenario(argc, argv,
                     {{"if", Conditional<CU_GRAPH_COND_TYPE_IF>},
                      {"while", Conditional<CU_GRAPH_COND_TYPE_WHILE>},
                      {"memory-nodes", MemoryNodes},
                      {"captured-allocation", CapturedAllocation},
                      {"stream-writes", StreamWrites},
                      {"device-updatable", DeviceUpdatable},
                      {"device-launch", DeviceLaunch},
                      {"device-launcher", DeviceLauncher},
                      {"pageable-copies", PageableCopies},
                      {"several-contexts", SeveralContexts}});
}
