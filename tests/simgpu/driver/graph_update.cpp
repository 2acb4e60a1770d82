// Changing an executable. Launches that are already queued keep what they had.
#include "tests/simgpu/driver/entry.h"
#include "tests/simgpu/driver/executable.h"
#include "tests/simgpu/driver/node_parameters.h"

namespace simgpu {
namespace {

bool Rebindable(const Binding& old, const Binding& fresh) {
  return !old.Stale() && old.locations == fresh.locations;
}

bool IsLinear(const CUDA_MEMCPY3D& copy) { return copy.Height == 1 && copy.Depth == 1; }

// Whether an executable's node may go from one to the other. Both are of one kind.
CUgraphExecUpdateResult Judge(const Action& old, const Action& fresh) {
  bool allowed = true;
  if (const auto* kernel = std::get_if<KernelAction>(&old)) {
    if (kernel->context != std::get<KernelAction>(fresh).context) {
      return CU_GRAPH_EXEC_UPDATE_ERROR_UNSUPPORTED_FUNCTION_CHANGE;
    }
  } else if (const auto* copy = std::get_if<CopyAction>(&old)) {
    allowed = Rebindable(copy->binding, std::get<CopyAction>(fresh).binding);
  } else if (const auto* set = std::get_if<MemsetAction>(&old)) {
    const auto& a = set->parameters;
    const auto& b = std::get<MemsetAction>(fresh).parameters;
    allowed = Rebindable(set->binding, std::get<MemsetAction>(fresh).binding) &&
              a.height == b.height &&
              (a.height == 1 || std::tie(a.width, a.pitch, a.elementSize) ==
                                    std::tie(b.width, b.pitch, b.elementSize));
  } else if (const auto* branch = std::get_if<ConditionalAction>(&old)) {
    allowed = branch->loops == std::get<ConditionalAction>(fresh).loops;
  }
  return allowed ? CU_GRAPH_EXEC_UPDATE_SUCCESS : CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED;
}

// Checks all of an update before it changes anything. It throws a CUgraphExecUpdateResultInfo.
class GraphUpdate {
 public:
  GraphUpdate(Graph& old, const Graph& fresh) { Pair(old, fresh); }

  void Apply() {
    for (auto& [node, action] : changes_) node->action = std::move(action);
    for (const auto& [old, fresh] : graphs_) {
      old->user_objects = fresh->user_objects;
      old->conditions = fresh->conditions;
    }
  }

 private:
  static void Insist(bool condition, CUgraphExecUpdateResult result, Node* node = nullptr,
                     Node* from = nullptr) {
    if (!condition) throw CUgraphExecUpdateResultInfo{result, HandleOf(node), HandleOf(from)};
  }

  // Sinks pair in order of creation, and then each pair's dependencies in the order given.
  void Pair(Graph& old, const Graph& fresh) {
    constexpr auto kTopology = CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
    graphs_.emplace_back(&old, &fresh);
    Insist(old.nodes.size() == fresh.nodes.size(), kTopology);
    const std::vector<Node*> old_sinks = old.Sinks();
    const std::vector<Node*> sinks = fresh.Sinks();
    Insist(old_sinks.size() == sinks.size(), kTopology, sinks.empty() ? nullptr : sinks.back());
    std::unordered_map<Node*, Node*> partner;  // In both directions.
    std::vector<Node*> pending;
    const auto match = [&](Node* mine, Node* theirs) {
      if (partner.contains(mine) || partner.contains(theirs)) return partner[mine] == theirs;
      partner[mine] = theirs;
      partner[theirs] = mine;
      pending.push_back(mine);
      return true;
    };
    for (std::size_t i = 0; i < sinks.size(); ++i) match(old_sinks[i], sinks[i]);
    while (!pending.empty()) {
      Node& mine = *pending.back();
      Node* theirs = partner[&mine];
      pending.pop_back();
      Insist(mine.dependencies.size() == theirs->dependencies.size(), kTopology, theirs);
      for (std::size_t i = 0; i < mine.dependencies.size(); ++i) {
        const Edge& a = mine.dependencies[i];
        const Edge& b = theirs->dependencies[i];
        Insist(match(a.from, b.from) && std::memcmp(&a.data, &b.data, sizeof a.data) == 0,
               kTopology, theirs, b.from);
      }
    }
    for (const auto& node : old.nodes) Plan(*node, *partner[node.get()]);
  }

  void Plan(Node& old, Node& fresh) {
    Insist(old.type() == fresh.type(), CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED, &fresh);
    if (old.nested() != nullptr) Pair(*old.nested(), *fresh.nested());
    if (old.type() == CU_GRAPH_NODE_TYPE_GRAPH) return;
    Action action;
    try {
      action = Rebound(fresh.action);
    } catch (const Error&) {
      Insist(false, CU_GRAPH_EXEC_UPDATE_ERROR_PARAMETERS_CHANGED, &fresh);
    }
    const CUgraphExecUpdateResult verdict = Judge(old.action, action);
    Insist(verdict == CU_GRAPH_EXEC_UPDATE_SUCCESS, verdict, &fresh);
    if (const auto* kernel = std::get_if<KernelAction>(&action)) {
      constexpr int kUpdatable = CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE;
      constexpr int kCooperative = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
      const KernelAction& before = old.As<KernelAction>();
      Insist(!kernel->attributes.contains(kUpdatable) && !before.attributes.contains(kUpdatable),
             CU_GRAPH_EXEC_UPDATE_ERROR_NOT_SUPPORTED, &fresh);
      Insist(
          kernel->Attribute(kCooperative).cooperative == before.Attribute(kCooperative).cooperative,
          CU_GRAPH_EXEC_UPDATE_ERROR_ATTRIBUTES_CHANGED, &fresh);
    }
    if (auto* branch = std::get_if<ConditionalAction>(&action)) {
      branch->body = old.As<ConditionalAction>().body;
    }
    changes_.emplace_back(&old, std::move(action));
  }

  std::vector<std::pair<Node*, Action>> changes_;
  std::vector<std::pair<Graph*, const Graph*>> graphs_;
};

CUresult ExecUpdate(CUgraphExec handle, CUgraph graph, CUgraphExecUpdateResultInfo* info) {
  Given(info) = {CU_GRAPH_EXEC_UPDATE_ERROR, nullptr, nullptr};
  const Graph& fresh = GetGraph(graph);
  fresh.Sorted();
  try {
    GraphUpdate(*GetExecutable(handle)->graph, fresh).Apply();
  } catch (const CUgraphExecUpdateResultInfo& refusal) {
    *info = refusal;
    return CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
  }
  return Answer(&info->result, CU_GRAPH_EXEC_UPDATE_SUCCESS);
}

CUresult ExecUpdateV1(CUgraphExec handle, CUgraph graph, CUgraphNode* culprit,
                      CUgraphExecUpdateResult* result) {
  Answer(result, CU_GRAPH_EXEC_UPDATE_ERROR);
  CUgraphExecUpdateResultInfo info{};
  const CUresult status = ExecUpdate(handle, graph, &info);
  if (culprit != nullptr) *culprit = info.errorNode;
  *result = info.result;
  return status;
}

// The node must still be in the graph that was instantiated.
Node& CopyOf(CUgraphExec handle, CUgraphNode node) {
  const auto& copies = GetExecutable(handle)->copies;
  const auto found = copies.find(GetNode(node).id);
  Require(found != copies.end());
  return *found->second;
}

CUresult ExecSet(CUgraphExec handle, CUgraphNode original, Action action) {
  Node& node = CopyOf(handle, original);
  Require(action.index() == node.action.index() &&
          Judge(node.action, action) == CU_GRAPH_EXEC_UPDATE_SUCCESS);
  if (const auto* copy = std::get_if<CopyAction>(&action)) {
    Require(IsLinear(copy->parameters) && IsLinear(node.As<CopyAction>().parameters));
  }
  if (const auto* child = std::get_if<ChildAction>(&action)) {
    try {
      GraphUpdate(*node.nested(), *child->graph).Apply();
    } catch (const CUgraphExecUpdateResultInfo&) {
      return CUDA_ERROR_INVALID_VALUE;
    }
  } else {
    Replace(node, std::move(action));
  }
  return CUDA_SUCCESS;
}

template <typename Parameters>
CUresult ExecSetKernel(CUgraphExec handle, CUgraphNode node, const Parameters* parameters) {
  return ExecSet(handle, node, KernelFrom(parameters));
}

CUresult ExecSetMemcpy(CUgraphExec handle, CUgraphNode node, const CUDA_MEMCPY3D* parameters,
                       CUcontext context) {
  return ExecSet(handle, node, MakeCopy(Given(parameters), GetContext(context)));
}

CUresult ExecSetMemset(CUgraphExec handle, CUgraphNode node,
                       const CUDA_MEMSET_NODE_PARAMS* parameters, CUcontext context) {
  return ExecSet(handle, node, MakeMemset(Given(parameters), GetContext(context)));
}

CUresult ExecSetHost(CUgraphExec handle, CUgraphNode node,
                     const CUDA_HOST_NODE_PARAMS* parameters) {
  const CUDA_HOST_NODE_PARAMS& host = Given(parameters);
  return ExecSet(handle, node, HostFrom(host.fn, host.userData));
}

CUresult ExecSetChild(CUgraphExec handle, CUgraphNode node, CUgraph child) {
  return ExecSet(handle, node, ChildFrom(child));
}

template <typename Kind>
CUresult ExecSetEvent(CUgraphExec handle, CUgraphNode node, CUevent event) {
  return ExecSet(handle, node, Kind{EventFrom(event)});
}

CUresult ExecSetAny(CUgraphExec handle, CUgraphNode node, CUgraphNodeParams* parameters) {
  return ExecSet(handle, node, ActionFrom(Given(parameters)));
}

bool& EnabledFlag(CUgraphExec handle, CUgraphNode original) {
  Node& node = CopyOf(handle, original);
  Require(node.type() <= CU_GRAPH_NODE_TYPE_MEMSET);  // Or a kernel or a copy.
  return node.enabled;
}

CUresult NodeSetEnabled(CUgraphExec handle, CUgraphNode node, unsigned enabled) {
  EnabledFlag(handle, node) = enabled != 0;
  return CUDA_SUCCESS;
}

CUresult NodeGetEnabled(CUgraphExec handle, CUgraphNode node, unsigned* enabled) {
  return Answer(enabled, EnabledFlag(handle, node));
}

}  // namespace

SIMGPU_EXPORT(cuGraphExecUpdate, , 10020, kContext, ExecUpdateV1, 4)
SIMGPU_EXPORT(cuGraphExecUpdate, _v2, 12000, kContext, ExecUpdate, 3)
SIMGPU_EXPORT(cuGraphExecKernelNodeSetParams, , 10010, kContext,
              ExecSetKernel<CUDA_KERNEL_NODE_PARAMS_v1>, 3)
SIMGPU_EXPORT(cuGraphExecKernelNodeSetParams, _v2, 12000, kContext,
              ExecSetKernel<CUDA_KERNEL_NODE_PARAMS_v2>, 3)
SIMGPU_EXPORT(cuGraphExecMemcpyNodeSetParams, , 10020, kInit, ExecSetMemcpy, 4)
SIMGPU_EXPORT(cuGraphExecMemsetNodeSetParams, , 10020, kInit, ExecSetMemset, 4)
SIMGPU_EXPORT(cuGraphExecHostNodeSetParams, , 10020, kInit, ExecSetHost, 3)
SIMGPU_EXPORT(cuGraphExecChildGraphNodeSetParams, , 11010, kInit, ExecSetChild, 3)
SIMGPU_EXPORT(cuGraphExecEventRecordNodeSetEvent, , 11010, kInit, ExecSetEvent<RecordAction>, 3)
SIMGPU_EXPORT(cuGraphExecEventWaitNodeSetEvent, , 11010, kInit, ExecSetEvent<WaitAction>, 3)
SIMGPU_EXPORT(cuGraphExecNodeSetParams, , 12020, kInit, ExecSetAny, 3)
SIMGPU_EXPORT(cuGraphNodeSetEnabled, , 11060, kInit, NodeSetEnabled, 3)
SIMGPU_EXPORT(cuGraphNodeGetEnabled, , 11060, kInit, NodeGetEnabled, 3)

}  // namespace simgpu
