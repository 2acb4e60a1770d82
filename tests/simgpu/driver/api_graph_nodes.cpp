// Adding nodes to graphs, and reading and changing their parameters.
#include "tests/simgpu/driver/entry.h"
#include "tests/simgpu/driver/modules.h"
#include "tests/simgpu/driver/node_parameters.h"

namespace simgpu {
namespace {

template <typename Parameters>
WritesAction WritesFrom(const Parameters& given) {
  Require(given.count != 0 && given.paramArray != nullptr && given.flags == 0);
  WritesAction action{&GetContext(given.ctx), {given.paramArray, given.paramArray + given.count}};
  for (const CUstreamBatchMemOpParams& write : action.writes) {
    Require(write.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32 ||
                write.operation == CU_STREAM_MEM_OP_WRITE_VALUE_64,
            CUDA_ERROR_NOT_SUPPORTED);
  }
  return action;
}

// Where a new node goes. It is checked first, since making some actions has effects.
class Slot {
 public:
  Slot(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, std::size_t count,
       const CUgraphEdgeData* data = nullptr)
      : node_(Given(node)),
        graph_(GetGraph(graph)),
        edges_(EdgesFrom(graph_, after, data, count)) {}

  CUresult Fill(Action action) {
    node_ = HandleOf(&graph_.Add(std::move(action), std::move(edges_)));
    return CUDA_SUCCESS;
  }

 private:
  CUgraphNode& node_;
  Graph& graph_;
  std::vector<Edge> edges_;
};

template <typename Parameters>
CUresult AddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                       std::size_t count, const Parameters* parameters) {
  return Slot(node, graph, after, count).Fill(KernelFrom(parameters));
}

CUresult AddMemcpyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                       std::size_t count, const CUDA_MEMCPY3D* parameters, CUcontext context) {
  return Slot(node, graph, after, count).Fill(MakeCopy(Given(parameters), GetContext(context)));
}

CUresult AddMemsetNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                       std::size_t count, const CUDA_MEMSET_NODE_PARAMS* parameters,
                       CUcontext context) {
  return Slot(node, graph, after, count).Fill(MakeMemset(Given(parameters), GetContext(context)));
}

CUresult AddHostNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, std::size_t count,
                     const CUDA_HOST_NODE_PARAMS* parameters) {
  const CUDA_HOST_NODE_PARAMS& host = Given(parameters);
  return Slot(node, graph, after, count).Fill(HostFrom(host.fn, host.userData));
}

CUresult AddEmptyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                      std::size_t count) {
  return Slot(node, graph, after, count).Fill(EmptyAction{});
}

CUresult AddChildNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, std::size_t count,
                      CUgraph child) {
  return Slot(node, graph, after, count).Fill(ChildFrom(child));
}

template <typename Kind>
CUresult AddEventNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, std::size_t count,
                      CUevent event) {
  return Slot(node, graph, after, count).Fill(Kind{EventFrom(event)});
}

CUresult AddAllocNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, std::size_t count,
                      CUDA_MEM_ALLOC_NODE_PARAMS* parameters) {
  return Slot(node, graph, after, count).Fill(MakeAlloc(Given(parameters), CurrentContext()));
}

CUresult AddFreeNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, std::size_t count,
                     CUdeviceptr address) {
  return Slot(node, graph, after, count).Fill(MakeFree(address));
}

CUresult AddWritesNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                       std::size_t count, const CUDA_BATCH_MEM_OP_NODE_PARAMS* parameters) {
  return Slot(node, graph, after, count).Fill(WritesFrom(Given(parameters)));
}

ConditionalAction ConditionalFrom(CUDA_CONDITIONAL_NODE_PARAMS& given) {
  static auto* const kBodies = new std::deque<CUgraph>;  // What `phGraph_out` points into.
  Require(given.size == 1 && given.type <= CU_GRAPH_COND_TYPE_WHILE, CUDA_ERROR_NOT_SUPPORTED);
  Require(!std::exchange(GetCondition(given.handle).used, true));
  ConditionalAction action{given.handle, given.type == CU_GRAPH_COND_TYPE_WHILE,
                           std::make_shared<Graph>()};
  given.phGraph_out = &kBodies->emplace_back(HandleOf(action.body.get()));
  return action;
}

CUresult AddNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                 const CUgraphEdgeData* data, std::size_t count, CUgraphNodeParams* parameters) {
  Slot slot(node, graph, after, count, data);
  switch (Given(parameters).type) {
    case CU_GRAPH_NODE_TYPE_CONDITIONAL:
      return slot.Fill(ConditionalFrom(parameters->conditional));
    case CU_GRAPH_NODE_TYPE_MEM_FREE:
      return slot.Fill(MakeFree(parameters->free.dptr));
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC: {
      auto& alloc = parameters->alloc;
      CUDA_MEM_ALLOC_NODE_PARAMS older{alloc.poolProps, nullptr, 0, alloc.bytesize, 0};
      slot.Fill(MakeAlloc(older, CurrentContext()));
      return Answer(&alloc.dptr, older.dptr);
    }
    default:
      return slot.Fill(ActionFrom(*parameters));
  }
}

CUresult AddNodeV1(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, std::size_t count,
                   CUgraphNodeParams* parameters) {
  return AddNode(node, graph, after, nullptr, count, parameters);
}

CUresult ConditionalHandleCreate(CUgraphConditionalHandle* handle, CUgraph graph, CUcontext context,
                                 unsigned initial, unsigned flags) {
  Require(handle != nullptr && flags <= CU_GRAPH_COND_ASSIGN_DEFAULT);
  GetContext(context);
  return Answer(handle, GetGraph(graph).conditions.emplace_back(
                            NewCondition({.initial = initial, .resets = flags != 0})));
}

template <typename Parameters>
CUresult KernelNodeGetParams(CUgraphNode node, Parameters* parameters) {
  const KernelAction& kernel = GetNode(node).As<KernelAction>();
  const auto or_null = [](std::vector<void*>& list) {
    return list.empty() ? nullptr : list.data();
  };
  Parameters& out = Given(parameters) = {};
  out.func = kernel.handle;
  std::tie(out.gridDimX, out.gridDimY, out.gridDimZ, out.blockDimX, out.blockDimY, out.blockDimZ) =
      std::tuple_cat(kernel.shape);
  out.sharedMemBytes = kernel.shared_bytes;
  out.kernelParams = or_null(kernel.arguments->parameters);
  out.extra = or_null(kernel.arguments->extra);
  if constexpr (requires { out.kern; }) {
    out.ctx = HandleOf(kernel.context);
    const auto function = FindFunction(kernel.handle);
    if (function != nullptr && function->context == nullptr) {
      out.kern = reinterpret_cast<CUkernel>(std::exchange(out.func, nullptr));
    }
  }
  return CUDA_SUCCESS;
}

template <typename Kind>
CUresult NodeGetParams(CUgraphNode node, decltype(Kind::parameters)* parameters) {
  return Answer(parameters, GetNode(node).As<Kind>().parameters);
}

CUresult HostNodeGetParams(CUgraphNode node, CUDA_HOST_NODE_PARAMS* parameters) {
  const HostAction& host = GetNode(node).As<HostAction>();
  return Answer(parameters, CUDA_HOST_NODE_PARAMS{host.function, host.data});
}

CUresult ChildNodeGetGraph(CUgraphNode node, CUgraph* graph) {
  return Answer(graph, HandleOf(GetNode(node).As<ChildAction>().graph.get()));
}

template <typename Kind>
CUresult EventNodeGetEvent(CUgraphNode node, CUevent* event) {
  return Answer(event, reinterpret_cast<CUevent>(GetNode(node).As<Kind>().event.get()));
}

CUresult FreeNodeGetParams(CUgraphNode node, CUdeviceptr* address) {
  return Answer(address, GetNode(node).As<FreeAction>().address);
}

CUresult WritesNodeGetParams(CUgraphNode node, CUDA_BATCH_MEM_OP_NODE_PARAMS* parameters) {
  auto& [context, writes] = GetNode(node).As<WritesAction>();
  return Answer(parameters,
                CUDA_BATCH_MEM_OP_NODE_PARAMS{
                    HandleOf(context), static_cast<unsigned>(writes.size()), writes.data(), 0});
}

CUresult KernelNodeGetAttribute(CUgraphNode node, CUlaunchAttributeID id,
                                CUlaunchAttributeValue* value) {
  Require(IsNodeAttribute(id));
  return Answer(value, GetNode(node).As<KernelAction>().Attribute(id));
}

CUresult KernelNodeSetAttribute(CUgraphNode node, CUlaunchAttributeID id,
                                const CUlaunchAttributeValue* value) {
  SetAttribute(GetNode(node).As<KernelAction>(), id, Given(value));
  return CUDA_SUCCESS;
}

CUresult ReplaceIn(CUgraphNode node, Action action) {
  Replace(GetNode(node), std::move(action));
  return CUDA_SUCCESS;
}

template <typename Parameters>
CUresult KernelNodeSetParams(CUgraphNode node, const Parameters* parameters) {
  return ReplaceIn(node, KernelFrom(parameters));
}

CUresult MemcpyNodeSetParams(CUgraphNode node, const CUDA_MEMCPY3D* parameters) {
  return ReplaceIn(node, MakeCopy(Given(parameters), *GetNode(node).As<CopyAction>().context));
}

CUresult MemsetNodeSetParams(CUgraphNode node, const CUDA_MEMSET_NODE_PARAMS* parameters) {
  return ReplaceIn(node, MakeMemset(Given(parameters), *GetNode(node).As<MemsetAction>().context));
}

CUresult HostNodeSetParams(CUgraphNode node, const CUDA_HOST_NODE_PARAMS* parameters) {
  const CUDA_HOST_NODE_PARAMS& host = Given(parameters);
  return ReplaceIn(node, HostFrom(host.fn, host.userData));
}

template <typename Kind>
CUresult EventNodeSetEvent(CUgraphNode node, CUevent event) {
  return ReplaceIn(node, Kind{EventFrom(event)});
}

CUresult NodeSetParams(CUgraphNode node, CUgraphNodeParams* parameters) {
  return ReplaceIn(node, ActionFrom(Given(parameters)));
}

}  // namespace

ChildAction ChildFrom(CUgraph handle) {
  const Graph& graph = GetGraph(handle);
  Require(!graph.Unique(), CUDA_ERROR_NOT_SUPPORTED);
  return {graph.Clone()};
}

Action ActionFrom(const CUgraphNodeParams& parameters) {
  switch (parameters.type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
      return KernelFrom(&parameters.kernel);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
      return MakeCopy(parameters.memcpy.copyParams, GetContext(parameters.memcpy.copyCtx));
    case CU_GRAPH_NODE_TYPE_MEMSET: {
      const auto& set = parameters.memset;
      return MakeMemset({set.dst, set.pitch, set.value, set.elementSize, set.width, set.height},
                        GetContext(set.ctx));
    }
    case CU_GRAPH_NODE_TYPE_HOST:
      return HostFrom(parameters.host.fn, parameters.host.userData);
    case CU_GRAPH_NODE_TYPE_GRAPH:
      return ChildFrom(parameters.graph.graph);
    case CU_GRAPH_NODE_TYPE_EMPTY:
      return EmptyAction{};
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT:
      return WaitAction{EventFrom(parameters.eventWait.event)};
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD:
      return RecordAction{EventFrom(parameters.eventRecord.event)};
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
      return WritesFrom(parameters.memOp);
    default:
      throw Error{CUDA_ERROR_NOT_SUPPORTED};
  }
}

void Replace(Node& node, Action action) {
  Require(action.index() == node.action.index());
  if (auto* kernel = std::get_if<KernelAction>(&action)) {
    kernel->attributes = node.As<KernelAction>().attributes;
  }
  node.action = std::move(action);
}

using KernelV1 = CUDA_KERNEL_NODE_PARAMS_v1;
using KernelV2 = CUDA_KERNEL_NODE_PARAMS_v2;
SIMGPU_EXPORT(cuGraphAddKernelNode, , 10000, kContext, AddKernelNode<KernelV1>, 5)
SIMGPU_EXPORT(cuGraphAddKernelNode, _v2, 12000, kContext, AddKernelNode<KernelV2>, 5)
SIMGPU_EXPORT(cuGraphAddMemcpyNode, , 10000, kInit, AddMemcpyNode, 6)
SIMGPU_EXPORT(cuGraphAddMemsetNode, , 10000, kInit, AddMemsetNode, 6)
SIMGPU_EXPORT(cuGraphAddHostNode, , 10000, kInit, AddHostNode, 5)
SIMGPU_EXPORT(cuGraphAddEmptyNode, , 10000, kInit, AddEmptyNode, 4)
SIMGPU_EXPORT(cuGraphAddChildGraphNode, , 10000, kInit, AddChildNode, 5)
SIMGPU_EXPORT(cuGraphAddEventRecordNode, , 11010, kInit, AddEventNode<RecordAction>, 5)
SIMGPU_EXPORT(cuGraphAddEventWaitNode, , 11010, kInit, AddEventNode<WaitAction>, 5)
SIMGPU_EXPORT(cuGraphAddMemAllocNode, , 11040, kContext, AddAllocNode, 5)
SIMGPU_EXPORT(cuGraphAddMemFreeNode, , 11040, kInit, AddFreeNode, 5)
SIMGPU_EXPORT(cuGraphAddBatchMemOpNode, , 11070, kInit, AddWritesNode, 5)
SIMGPU_EXPORT(cuGraphAddNode, , 12020, kInit, AddNodeV1, 5)
SIMGPU_EXPORT(cuGraphAddNode, _v2, 12030, kInit, AddNode, 6)
SIMGPU_EXPORT(cuGraphConditionalHandleCreate, , 12030, kInit, ConditionalHandleCreate, 5)
SIMGPU_EXPORT(cuGraphKernelNodeGetParams, , 10000, kInit, KernelNodeGetParams<KernelV1>, 2)
SIMGPU_EXPORT(cuGraphKernelNodeGetParams, _v2, 12000, kInit, KernelNodeGetParams<KernelV2>, 2)
SIMGPU_EXPORT(cuGraphMemcpyNodeGetParams, , 10000, kInit, NodeGetParams<CopyAction>, 2)
SIMGPU_EXPORT(cuGraphMemsetNodeGetParams, , 10000, kInit, NodeGetParams<MemsetAction>, 2)
SIMGPU_EXPORT(cuGraphHostNodeGetParams, , 10000, kInit, HostNodeGetParams, 2)
SIMGPU_EXPORT(cuGraphChildGraphNodeGetGraph, , 10000, kInit, ChildNodeGetGraph, 2)
SIMGPU_EXPORT(cuGraphEventRecordNodeGetEvent, , 11010, kInit, EventNodeGetEvent<RecordAction>, 2)
SIMGPU_EXPORT(cuGraphEventWaitNodeGetEvent, , 11010, kInit, EventNodeGetEvent<WaitAction>, 2)
SIMGPU_EXPORT(cuGraphMemAllocNodeGetParams, , 11040, kInit, NodeGetParams<AllocAction>, 2)
SIMGPU_EXPORT(cuGraphMemFreeNodeGetParams, , 11040, kInit, FreeNodeGetParams, 2)
SIMGPU_EXPORT(cuGraphBatchMemOpNodeGetParams, , 11070, kInit, WritesNodeGetParams, 2)
SIMGPU_EXPORT(cuGraphKernelNodeGetAttribute, , 11000, kInit, KernelNodeGetAttribute, 3)
SIMGPU_EXPORT(cuGraphKernelNodeSetAttribute, , 11000, kInit, KernelNodeSetAttribute, 3)
SIMGPU_EXPORT(cuGraphKernelNodeSetParams, , 10000, kContext, KernelNodeSetParams<KernelV1>, 2)
SIMGPU_EXPORT(cuGraphKernelNodeSetParams, _v2, 12000, kContext, KernelNodeSetParams<KernelV2>, 2)
SIMGPU_EXPORT(cuGraphMemcpyNodeSetParams, , 10000, kInit, MemcpyNodeSetParams, 2)
SIMGPU_EXPORT(cuGraphMemsetNodeSetParams, , 10000, kInit, MemsetNodeSetParams, 2)
SIMGPU_EXPORT(cuGraphHostNodeSetParams, , 10000, kInit, HostNodeSetParams, 2)
SIMGPU_EXPORT(cuGraphEventRecordNodeSetEvent, , 11010, kInit, EventNodeSetEvent<RecordAction>, 2)
SIMGPU_EXPORT(cuGraphEventWaitNodeSetEvent, , 11010, kInit, EventNodeSetEvent<WaitAction>, 2)
SIMGPU_EXPORT(cuGraphNodeSetParams, , 12020, kInit, NodeSetParams, 2)

}  // namespace simgpu
