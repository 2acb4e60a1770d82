#include "tests/simgpu/driver/executable.h"

#include "tests/simgpu/driver/capture.h"
#include "tests/simgpu/driver/entry.h"
#include "tests/simgpu/driver/scheduler.h"

namespace simgpu {
namespace {

Handles<CUgraphExec, Executable>& Executables() {
  static auto* const kExecutables = new Handles<CUgraphExec, Executable>;
  return *kExecutables;
}

// What the device can run with no help from the host.
void RequireDeviceOnly(const Graph& graph) {
  for (const Node* node : graph.AllNodes()) {
    const CUgraphNodeType type = node->type();
    Require(type <= CU_GRAPH_NODE_TYPE_MEMSET || type == CU_GRAPH_NODE_TYPE_EMPTY ||
            node->nested() != nullptr);
  }
}

CUresult GraphInstantiate(CUgraphExec* handle, CUgraph source_handle, unsigned long long flags) {
  Graph& source = GetGraph(source_handle);
  Require(handle != nullptr && flags < 16);
  Require(!source.capturing, CUDA_ERROR_ILLEGAL_STATE);
  Require(!source.Unique() || source.instance.expired(), CUDA_ERROR_NOT_SUPPORTED);
  if ((flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) != 0) {
    Require(!source.nodes.empty() &&
            (flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH) == 0);
    RequireDeviceOnly(source);
  }
  const auto executable = std::make_shared<Executable>();
  executable->graph = source.Clone();
  executable->flags = flags;
  executable->graph->Sorted();
  for (Node* node : executable->graph->AllNodes()) {
    node->action = Rebound(node->action);
    executable->copies[node->origin] = node;
    if (node->nested() != nullptr) node->nested()->Sorted();
    if (node->type() == CU_GRAPH_NODE_TYPE_CONDITIONAL) RequireDeviceOnly(*node->nested());
  }
  source.instance = executable;
  return Answer(handle, Executables().Add(executable));
}

CUresult GraphInstantiateWithLog(CUgraphExec* executable, CUgraph handle, CUgraphNode* /*culprit*/,
                                 char* /*log*/, std::size_t /*log_size*/) {
  return GraphInstantiate(executable, handle, 0);
}

CUresult GraphInstantiateWithParams(CUgraphExec* executable, CUgraph handle,
                                    CUDA_GRAPH_INSTANTIATE_PARAMS* parameters) {
  Require(parameters != nullptr);
  parameters->hErrNode_out = nullptr;
  parameters->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
  GraphInstantiate(executable, handle, parameters->flags);
  parameters->result_out = CUDA_GRAPH_INSTANTIATE_SUCCESS;
  return CUDA_SUCCESS;
}

CUresult GraphExecGetFlags(CUgraphExec handle, cuuint64_t* flags) {
  return Answer(flags, GetExecutable(handle)->flags & ~CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD);
}

// It runs nothing, but takes its turn among the launches.
CUresult GraphUpload(CUgraphExec handle, CUstream stream_handle) {
  const auto executable = GetExecutable(handle);
  const StreamPtr stream = GetStream(stream_handle);
  RequireNotCapturing(*stream);
  executable->last_launch = Submit(stream, {}, {executable->last_launch});
  return CUDA_SUCCESS;
}

CUresult GraphExecDestroy(CUgraphExec handle) {
  return Executables().Remove(handle, CUDA_ERROR_INVALID_VALUE);
}

}  // namespace

std::shared_ptr<Executable> GetExecutable(CUgraphExec handle) {
  return Executables().Get(handle, CUDA_ERROR_INVALID_VALUE);
}

Action Rebound(const Action& action) {
  if (const auto* copy = std::get_if<CopyAction>(&action)) {
    return MakeCopy(copy->parameters, *copy->context);
  }
  if (const auto* set = std::get_if<MemsetAction>(&action)) {
    return MakeMemset(set->parameters, *set->context);
  }
  return action;
}

SIMGPU_EXPORT(cuGraphInstantiate, , 10000, kContext, GraphInstantiateWithLog, 5)
SIMGPU_EXPORT(cuGraphInstantiate, _v2, 11000, kContext, GraphInstantiateWithLog, 5)
SIMGPU_EXPORT_TWINS(cuGraphInstantiateWithParams, , _ptsz, 12000, kContext,
                    GraphInstantiateWithParams, 3)
SIMGPU_EXPORT(cuGraphInstantiateWithFlags, , 11040, kContext, GraphInstantiate, 3)
SIMGPU_EXPORT(cuGraphExecGetFlags, , 12000, kInit, GraphExecGetFlags, 2)
SIMGPU_EXPORT_TWINS(cuGraphUpload, , _ptsz, 11010, kContext, GraphUpload, 2)
SIMGPU_EXPORT(cuGraphExecDestroy, , 10000, kInit, GraphExecDestroy, 1)

}  // namespace simgpu
