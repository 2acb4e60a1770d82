// From the structs that CUDA describes nodes with to actions.
#pragma once

#include "tests/simgpu/driver/graph.h"

namespace simgpu {

template <typename T>
T& Given(T* pointer) {
  Require(pointer != nullptr);
  return *pointer;
}

// Takes any version of CUDA_KERNEL_NODE_PARAMS.
template <typename Parameters>
KernelAction KernelFrom(const Parameters* parameters) {
  const Parameters& given = Given(parameters);
  CUfunction handle = given.func;
  CUcontext context = nullptr;
  if constexpr (requires { given.kern; }) {
    if (handle == nullptr) {
      handle = reinterpret_cast<CUfunction>(given.kern);
      context = given.ctx;
    }
  }
  return MakeKernel(handle, GetContext(context),
                    {given.gridDimX, given.gridDimY, given.gridDimZ, given.blockDimX,
                     given.blockDimY, given.blockDimZ},
                    given.sharedMemBytes, given.kernelParams, given.extra);
}

inline HostAction HostFrom(CUhostFn function, void* data) {
  Require(function != nullptr);
  return {function, data};
}

inline std::shared_ptr<Event> EventFrom(CUevent handle) {
  return Sim().events.Get(handle, CUDA_ERROR_INVALID_VALUE);
}

// Clones the graph.
ChildAction ChildFrom(CUgraph handle);
// Any node whose making has no other effect: not a memory or conditional node.
Action ActionFrom(const CUgraphNodeParams& parameters);
// Gives a node new parameters of its own kind. A kernel keeps its attributes.
void Replace(Node& node, Action action);

}  // namespace simgpu
