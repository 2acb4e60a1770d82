#include "tests/simgpu/driver/graph.h"

#include <unordered_set>

namespace simgpu {
namespace {

struct Graphs {
  std::unordered_set<const void*> graphs;
  std::unordered_set<const void*> nodes;
  Handles<CUgraph, Graph> owned;
  std::deque<Condition> conditions;
  std::uint64_t last_node_id = 0;
};

Graphs& TheGraphs() {
  static auto* const kGraphs = new Graphs;
  return *kGraphs;
}

// Far from any small integer, so that a handle is not mistaken for another argument.
constexpr CUgraphConditionalHandle kFirstCondition = 0xC0DE'0000;

}  // namespace

Node::Node(Graph& graph, Action action)
    : graph(&graph), action(std::move(action)), id(++TheGraphs().last_node_id) {
  TheGraphs().nodes.insert(this);
}

Node::~Node() { TheGraphs().nodes.erase(this); }

CUgraphNodeType Node::type() const {
  constexpr std::array<CUgraphNodeType, std::variant_size_v<Action>> kTypes{
      CU_GRAPH_NODE_TYPE_EMPTY,        CU_GRAPH_NODE_TYPE_KERNEL,
      CU_GRAPH_NODE_TYPE_MEMCPY,       CU_GRAPH_NODE_TYPE_MEMSET,
      CU_GRAPH_NODE_TYPE_HOST,         CU_GRAPH_NODE_TYPE_GRAPH,
      CU_GRAPH_NODE_TYPE_EVENT_RECORD, CU_GRAPH_NODE_TYPE_WAIT_EVENT,
      CU_GRAPH_NODE_TYPE_MEM_ALLOC,    CU_GRAPH_NODE_TYPE_MEM_FREE,
      CU_GRAPH_NODE_TYPE_BATCH_MEM_OP, CU_GRAPH_NODE_TYPE_CONDITIONAL};
  return kTypes[action.index()];
}

Graph* Node::nested() const {
  if (const auto* child = std::get_if<ChildAction>(&action)) return child->graph.get();
  const auto* conditional = std::get_if<ConditionalAction>(&action);
  return conditional == nullptr ? nullptr : conditional->body.get();
}

Graph::Graph() { TheGraphs().graphs.insert(this); }
Graph::~Graph() { TheGraphs().graphs.erase(this); }

Node& Graph::Add(Action action, std::vector<Edge> dependencies) {
  for (const Edge& edge : dependencies) RequireFits(edge, action);
  Node& node = *nodes.emplace_back(std::make_unique<Node>(*this, std::move(action)));
  node.dependencies = std::move(dependencies);
  return node;
}

std::shared_ptr<Graph> Graph::Clone() const {
  auto clone = std::make_shared<Graph>();
  clone->user_objects = user_objects;
  clone->conditions = conditions;
  std::unordered_map<const Node*, Node*> copies;
  for (const auto& node : nodes) {
    Node& copy = clone->Add(node->action, {});
    copy.origin = node->id;
    copies[node.get()] = &copy;
    if (auto* child = std::get_if<ChildAction>(&copy.action)) child->graph = child->graph->Clone();
    if (auto* branch = std::get_if<ConditionalAction>(&copy.action)) {
      branch->body = branch->body->Clone();
    }
  }
  for (const auto& node : nodes) {
    for (const Edge& edge : node->dependencies) {
      copies[node.get()]->dependencies.push_back({copies[edge.from], edge.data});
    }
  }
  return clone;
}

std::vector<Node*> Graph::Sorted() const {
  std::unordered_map<const Node*, std::size_t> waiting;
  std::unordered_map<const Node*, std::vector<Node*>> dependents;
  std::vector<Node*> order;
  for (const auto& node : nodes) {
    waiting[node.get()] = node->dependencies.size();
    for (const Edge& edge : node->dependencies) dependents[edge.from].push_back(node.get());
    if (node->dependencies.empty()) order.push_back(node.get());
  }
  for (std::size_t i = 0; i < order.size(); ++i) {
    for (Node* next : dependents[order[i]]) {
      if (--waiting[next] == 0) order.push_back(next);
    }
  }
  Require(order.size() == nodes.size());
  return order;
}

std::vector<Node*> Graph::Sinks() const {
  std::unordered_set<const Node*> inner;
  for (const auto& node : nodes) {
    for (const Edge& edge : node->dependencies) inner.insert(edge.from);
  }
  std::vector<Node*> sinks;
  for (const auto& node : nodes) {
    if (!inner.contains(node.get())) sinks.push_back(node.get());
  }
  return sinks;
}

std::vector<Node*> Graph::AllNodes() const {
  std::vector<Node*> all;
  for (const auto& node : nodes) {
    all.push_back(node.get());
    if (const Graph* inner = node->nested()) {
      std::ranges::copy(inner->AllNodes(), std::back_inserter(all));
    }
  }
  return all;
}

bool Graph::Unique() const {
  return std::ranges::any_of(nodes, [](const auto& node) {
    if (const auto* kernel = std::get_if<KernelAction>(&node->action)) {
      return kernel->attributes.contains(CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE);
    }
    const CUgraphNodeType type = node->type();
    return type == CU_GRAPH_NODE_TYPE_MEM_ALLOC || type == CU_GRAPH_NODE_TYPE_MEM_FREE ||
           type == CU_GRAPH_NODE_TYPE_CONDITIONAL;
  });
}

Graph& GetGraph(CUgraph handle) {
  Require(TheGraphs().graphs.contains(handle));
  return *reinterpret_cast<Graph*>(handle);
}

Node& GetNode(CUgraphNode handle) {
  Require(TheGraphs().nodes.contains(handle));
  return *reinterpret_cast<Node*>(handle);
}

Handles<CUgraph, Graph>& OwnedGraphs() { return TheGraphs().owned; }

std::vector<Edge> EdgesFrom(const Graph& graph, const CUgraphNode* nodes,
                            const CUgraphEdgeData* data, std::size_t count) {
  Require(nodes != nullptr || count == 0);
  std::vector<Edge> edges;
  for (std::size_t i = 0; i < count; ++i) {
    Node& from = GetNode(nodes[i]);
    Require(from.graph == &graph && std::ranges::count(edges, &from, &Edge::from) == 0);
    edges.push_back({&from, data == nullptr ? CUgraphEdgeData{} : data[i]});
  }
  return edges;
}

void RequireFits(const Edge& edge, const Action& to) {
  Require(IsPlain(edge.data) ||
          (edge.from->type() == CU_GRAPH_NODE_TYPE_KERNEL && edge.data.to_port == 0 &&
           std::holds_alternative<KernelAction>(to)));
}

CUgraphConditionalHandle NewCondition(Condition condition) {
  TheGraphs().conditions.push_back(condition);
  return kFirstCondition + TheGraphs().conditions.size() - 1;
}

Condition& GetCondition(CUgraphConditionalHandle handle) {
  Require(handle - kFirstCondition < TheGraphs().conditions.size());
  return TheGraphs().conditions[handle - kFirstCondition];
}

}  // namespace simgpu
