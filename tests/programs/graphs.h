// Building, capturing and replaying CUDA graphs.
#pragma once

#include "tests/programs/measures.h"

namespace sample {

using Nodes = std::vector<CUgraphNode>;

inline CUcontext CurrentContext() {
  CUcontext context = nullptr;
  Ok(cuCtxGetCurrent(&context));
  return context;
}

// Loads a kernel into the current context.
template <auto Function>
CUfunction LoadFunction(const char* name) {
  const simgpu::Kernel kernel = simgpu::Describe<Function>(name);
  Expect(simgpuRegisterKernel(&kernel) == 0);
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  Ok(cuModuleLoadData(&module, "image"));
  Ok(cuModuleGetFunction(&function, module, name));
  return function;
}

inline CUfunction StirFunction() {
  static CUfunction function = LoadFunction<kernels::Stir>("stir_node");
  return function;
}

// The parameters of a kernel that takes two buffers. They point into this object.
struct Call {
  Call(Buffer to, Buffer from, CUfunction function = StirFunction()) : to(to), from(from) {
    parameters.func = function;
    parameters.gridDimX = parameters.gridDimY = parameters.gridDimZ = 1;
    parameters.blockDimX = parameters.blockDimY = parameters.blockDimZ = 1;
    parameters.kernelParams = arguments.data();
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  const CUDA_KERNEL_NODE_PARAMS* get() const { return &parameters; }

  Buffer to;
  Buffer from;
  std::array<void*, 2> arguments{&to, &from};
  CUDA_KERNEL_NODE_PARAMS parameters{};
};

inline CUDA_MEMCPY3D CopyOf(Buffer to, const Word* from) {
  CUDA_MEMCPY3D copy{};
  copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
  copy.srcDevice = AddressOf(from);
  copy.dstDevice = AddressOf(to.data);
  copy.WidthInBytes = to.bytes();
  copy.Height = copy.Depth = 1;
  return copy;
}

inline CUDA_MEMSET_NODE_PARAMS MemsetOf(Buffer to, unsigned value) {
  return {AddressOf(to.data), 0, value, 4, 2 * to.words, 1};
}

// The same parameters, in the form that cuGraphAddNode and cuGraphExecNodeSetParams take.
inline CUgraphNodeParams Generic(CUgraphNodeType type) {
  CUgraphNodeParams generic{};
  generic.type = type;
  return generic;
}
inline CUgraphNodeParams Generic(const Call& call) {
  CUgraphNodeParams generic = Generic(CU_GRAPH_NODE_TYPE_KERNEL);
  static_assert(sizeof generic.kernel == sizeof call.parameters);
  std::memcpy(&generic.kernel, call.get(), sizeof generic.kernel);
  return generic;
}
inline CUgraphNodeParams Generic(const CUDA_MEMCPY3D& copy) {
  CUgraphNodeParams generic = Generic(CU_GRAPH_NODE_TYPE_MEMCPY);
  generic.memcpy = {0, 0, CurrentContext(), copy};
  return generic;
}
inline CUgraphNodeParams Generic(const CUDA_MEMSET_NODE_PARAMS& set) {
  CUgraphNodeParams generic = Generic(CU_GRAPH_NODE_TYPE_MEMSET);
  generic.memset = {set.dst,   set.pitch,  set.value,       set.elementSize,
                    set.width, set.height, CurrentContext()};
  return generic;
}
inline CUgraphNodeParams Generic(const CUDA_HOST_NODE_PARAMS& host) {
  CUgraphNodeParams generic = Generic(CU_GRAPH_NODE_TYPE_HOST);
  generic.host = {host.fn, host.userData};
  return generic;
}
inline CUgraphNodeParams Generic(CUgraph child) {
  CUgraphNodeParams generic = Generic(CU_GRAPH_NODE_TYPE_GRAPH);
  generic.graph.graph = child;
  return generic;
}

// Adds nodes, each after the one before unless After says otherwise.
class Builder {
 public:
  // If `generic`, nodes are made by cuGraphAddNode.
  explicit Builder(bool generic = false) : generic_(generic) { Ok(cuGraphCreate(&graph_, 0)); }
  explicit Builder(CUgraph existing) : graph_(existing) {}

  CUgraph graph() const { return graph_; }
  Builder& After(Nodes nodes) {
    after_ = std::move(nodes);
    return *this;
  }

  // `add` is a cuGraphAdd*Node, and `arguments` are those that follow the dependencies.
  CUgraphNode AddWith(auto add, auto... arguments) {
    CUgraphNode node = nullptr;
    Ok(add(&node, graph_, after_.data(), after_.size(), arguments...));
    after_ = {node};
    return node;
  }
  CUgraphNode AddGeneric(CUgraphNodeParams& parameters) {
    CUgraphNode node = nullptr;
    Ok(cuGraphAddNode_v2(&node, graph_, after_.data(), nullptr, after_.size(), &parameters));
    after_ = {node};
    return node;
  }

  CUgraphNode Add(const Call& call) {
    return Either(Generic(call), cuGraphAddKernelNode, call.get());
  }
  CUgraphNode Add(const CUDA_MEMCPY3D& copy) {
    return Either(Generic(copy), cuGraphAddMemcpyNode, &copy, CurrentContext());
  }
  CUgraphNode Add(const CUDA_MEMSET_NODE_PARAMS& set) {
    return Either(Generic(set), cuGraphAddMemsetNode, &set, CurrentContext());
  }
  CUgraphNode Add(const CUDA_HOST_NODE_PARAMS& host) {
    return Either(Generic(host), cuGraphAddHostNode, &host);
  }
  // Destroys the child, of which the node has a clone.
  CUgraphNode Add(CUgraph child) {
    CUgraphNode node = Either(Generic(child), cuGraphAddChildGraphNode, child);
    Ok(cuGraphDestroy(child));
    return node;
  }

  // A kernel for each layer.
  Nodes Read(Buffer sum, std::span<const Buffer> layers) {
    Nodes nodes;
    for (const Buffer layer : layers) nodes.push_back(Add(Call(sum, layer)));
    return nodes;
  }

 private:
  CUgraphNode Either(CUgraphNodeParams parameters, auto add, auto... arguments) {
    return generic_ ? AddGeneric(parameters) : AddWith(add, arguments...);
  }

  CUgraph graph_ = nullptr;
  bool generic_ = false;
  Nodes after_;
};

// Changes a node of an executable, by the call for its kind or by cuGraphExecNodeSetParams.
struct Setter {
  void Set(CUgraphNode node, const Call& call) const {
    Either(node, Generic(call), cuGraphExecKernelNodeSetParams, call.get());
  }
  void Set(CUgraphNode node, const CUDA_MEMCPY3D& copy) const {
    Either(node, Generic(copy), cuGraphExecMemcpyNodeSetParams, &copy, CurrentContext());
  }
  void Set(CUgraphNode node, const CUDA_MEMSET_NODE_PARAMS& set) const {
    Either(node, Generic(set), cuGraphExecMemsetNodeSetParams, &set, CurrentContext());
  }
  void Set(CUgraphNode node, const CUDA_HOST_NODE_PARAMS& host) const {
    Either(node, Generic(host), cuGraphExecHostNodeSetParams, &host);
  }
  // Destroys the child.
  void Set(CUgraphNode node, CUgraph child) const {
    Either(node, Generic(child), cuGraphExecChildGraphNodeSetParams, child);
    Ok(cuGraphDestroy(child));
  }
  void Either(CUgraphNode node, CUgraphNodeParams parameters, auto set, auto... arguments) const {
    Ok(generic ? cuGraphExecNodeSetParams(executable, node, &parameters)
               : set(executable, node, arguments...));
  }

  CUgraphExec executable;
  bool generic;
};

CUgraph CaptureGraph(cudaStream_t stream, auto body) {
  Ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  body();
  CUgraph graph = nullptr;
  Ok(cudaStreamEndCapture(stream, &graph));
  return graph;
}

inline CUgraph CaptureStep(const Model& model) {
  return CaptureGraph(model.stream, [&] {
    for (const Buffer layer : model.layers) model.Read(layer);
  });
}

inline CUgraphExec Instantiate(CUgraph graph, unsigned long long flags = 0) {
  CUgraphExec executable = nullptr;
  Ok(cuGraphInstantiate(&executable, graph, flags));
  return executable;
}

// Destroys the graph, as PyTorch does.
inline CUgraphExec Consume(CUgraph graph, unsigned long long flags = 0) {
  CUgraphExec executable = Instantiate(graph, flags);
  Ok(cuGraphDestroy(graph));
  return executable;
}

// Destroys the graph, and says whether the executable took its parameters.
inline bool Update(CUgraphExec executable, CUgraph graph) {
  CUgraphExecUpdateResultInfo info{};
  const CUresult result = cuGraphExecUpdate(executable, graph, &info);
  Expect(result == CUDA_SUCCESS || result == CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
  Expect((result == CUDA_SUCCESS) == (info.result == CU_GRAPH_EXEC_UPDATE_SUCCESS));
  Ok(cuGraphDestroy(graph));
  return result == CUDA_SUCCESS;
}

inline void Replay(CUgraphExec executable, cudaStream_t stream, int times = 1) {
  for (int i = 0; i < times; ++i) {
    Ok(cuGraphLaunch(executable, stream));
    Ok(cudaStreamSynchronize(stream));
  }
}

// Leaves time to learn the loop, and measures the mean of four more steps.
void MeasureReplays(auto step) {
  constexpr int kSteps = 4;
  for (int i = 0; i < 14; ++i) step();
  const auto read = [] {
    return std::array{std::pair{"graphs_cut", Summary("graphs_cut")},
                      std::pair{"graph_slices", Summary("graph_slices")},
                      std::pair{"driver_graph_launches", Simulated("graph_launches")},
                      std::pair{"nodes_run", Simulated("graph_nodes_run")}};
  };
  const auto before = read();
  MeasureSteps(kSteps, step);
  const auto after = read();
  for (std::size_t i = 0; i < after.size(); ++i) {
    // Rounded up, so that 0 means none at all.
    Measure(after[i].first, (after[i].second - before[i].second + kSteps - 1) / kSteps);
  }
  Measure("streamed", Summary("streamed_bytes"));
}

inline void MeasureAndPrint(const Model& model, CUgraphExec executable) {
  MeasureReplays([&] { Replay(executable, model.stream); });
  Ok(cuGraphExecDestroy(executable));
  model.PrintEveryByte();
}

inline CUevent NewEvent() {
  CUevent event = nullptr;
  Ok(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  return event;
}

// Zeroed.
inline Buffer NewPinned(std::size_t words) {
  void* memory = nullptr;
  Ok(cuMemHostAlloc(&memory, words * sizeof(Word), 0));
  std::memset(memory, 0, words * sizeof(Word));
  return {static_cast<Word*>(memory), words};
}

// A host node that mixes a word.
inline CUDA_HOST_NODE_PARAMS Mixing(Word* word) {
  return {[](void* data) { *static_cast<Word*>(data) = Mix(*static_cast<Word*>(data) + 1); }, word};
}

}  // namespace sample
