// Building and running graphs, for the conformance program.
#pragma once

#include "tests/simgpu/programs/conformance.h"

namespace conformance {

using Nodes = std::vector<CUgraphNode>;

// The parameters of a node that runs add_later. They point into this object.
struct Addition {
  Addition(const Fixture& f, CUdeviceptr to, CUdeviceptr from, std::uint32_t addend, Word delay = 0)
      : to(to), from(from), addend(addend), delay(delay) {
    parameters.func = f.function;
    parameters.gridDimX = parameters.gridDimY = parameters.gridDimZ = 1;
    parameters.blockDimX = parameters.blockDimY = parameters.blockDimZ = 1;
    parameters.kernelParams = arguments.data();
  }
  Addition(const Addition&) = delete;
  Addition& operator=(const Addition&) = delete;
  const CUDA_KERNEL_NODE_PARAMS* get() const { return &parameters; }

  CUdeviceptr to;
  CUdeviceptr from;
  std::uint32_t addend;
  Word delay;
  std::array<void*, 4> arguments{&to, &from, &addend, &delay};
  CUDA_KERNEL_NODE_PARAMS parameters{};
};

inline const CUgraphNode* DataOf(const Nodes& nodes) {
  return nodes.empty() ? nullptr : nodes.data();
}

inline CUgraph NewGraph() {
  CUgraph graph = nullptr;
  OK(CU(cuGraphCreate)(&graph, 0));
  return graph;
}

inline CUgraphNode AddKernel(CUgraph graph, const Nodes& after, const Addition& kernel) {
  CUgraphNode node = nullptr;
  OK(CU(cuGraphAddKernelNode)(&node, graph, DataOf(after), after.size(), &kernel.parameters));
  return node;
}

inline CUDA_MEMCPY3D WordCopy(CUdeviceptr to, CUdeviceptr from) {
  CUDA_MEMCPY3D copy{};
  copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
  copy.srcDevice = from;
  copy.dstDevice = to;
  copy.WidthInBytes = sizeof(Word);
  copy.Height = copy.Depth = 1;
  return copy;
}

// Sets the low half of a word.
inline CUDA_MEMSET_NODE_PARAMS WordSet(CUdeviceptr to, unsigned value) {
  return {to, 0, value, 4, 1, 1};
}

template <typename Calls>
CUgraph Captured(const Fixture& f, Calls calls) {
  CUgraph graph = nullptr;
  OK(CU(cuStreamBeginCapture)(f.stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  try {
    calls();
  } catch (const Mismatch&) {
    CU(cuStreamEndCapture)(f.stream, &graph);
    throw;
  }
  OK(CU(cuStreamEndCapture)(f.stream, &graph));
  return graph;
}

inline Nodes NodesOf(CUgraph graph) {
  std::size_t count = 0;
  OK(CU(cuGraphGetNodes)(graph, nullptr, &count));
  Nodes nodes(count);
  if (count != 0) OK(CU(cuGraphGetNodes)(graph, nodes.data(), &count));
  return nodes;
}

inline CUgraphExec Instantiate(CUgraph graph, unsigned long long flags = 0) {
  CUgraphExec executable = nullptr;
  OK(CU(cuGraphInstantiateWithFlags)(&executable, graph, flags));
  return executable;
}

// Launches it, and reads a word afterwards.
inline Word After(const Fixture& f, CUgraphExec executable, CUdeviceptr address) {
  OK(CU(cuGraphLaunch)(executable, f.stream));
  return f.Get(address);
}

inline CUresult Update(CUgraphExec executable, CUgraph graph) {
  CUgraphExecUpdateResultInfo info{};
  return CU(cuGraphExecUpdate)(executable, graph, &info);
}

// Returns the body of a new conditional node.
inline CUgraph AddConditional(const Fixture& f, CUgraph graph, CUgraphConditionalNodeType type,
                              unsigned initial, CUgraphConditionalHandle& handle) {
  OK(CU(cuGraphConditionalHandleCreate)(&handle, graph, f.context, initial,
                                        CU_GRAPH_COND_ASSIGN_DEFAULT));
  CUgraphNodeParams parameters{};
  parameters.type = CU_GRAPH_NODE_TYPE_CONDITIONAL;
  parameters.conditional = {handle, type, 1, nullptr, f.context};
  CUgraphNode node = nullptr;
  OK(CU(cuGraphAddNode_v2)(&node, graph, nullptr, nullptr, 0, &parameters));
  return parameters.conditional.phGraph_out[0];
}

}  // namespace conformance
