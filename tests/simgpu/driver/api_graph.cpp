// Making and destroying graphs, and their edges.
#include "tests/simgpu/driver/entry.h"
#include "tests/simgpu/driver/graph.h"

namespace simgpu {
namespace {

CUresult GraphCreate(CUgraph* graph, unsigned flags) {
  Require(graph != nullptr && flags == 0);
  return Answer(graph, OwnedGraphs().Add(std::make_shared<Graph>()));
}

CUresult GraphClone(CUgraph* clone, CUgraph handle) {
  Require(clone != nullptr);
  const Graph& original = GetGraph(handle);
  Require(!original.Unique(), CUDA_ERROR_NOT_SUPPORTED);
  return Answer(clone, OwnedGraphs().Add(original.Clone()));
}

CUresult GraphDestroy(CUgraph handle) {
  Require(!GetGraph(handle).capturing, CUDA_ERROR_ILLEGAL_STATE);
  return OwnedGraphs().Remove(handle, CUDA_ERROR_INVALID_VALUE);
}

CUresult NodeFindInClone(CUgraphNode* copy, CUgraphNode original, CUgraph clone) {
  const auto& nodes = GetGraph(clone).nodes;
  const auto found = std::ranges::find(nodes, GetNode(original).id, &Node::origin);
  Require(found != nodes.end());
  return Answer(copy, HandleOf(found->get()));
}

CUresult NodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  return Answer(type, GetNode(node).type());
}

// With no `nodes`, only counts. Otherwise fills `*count` entries, the spare ones with nulls.
CUresult ListEnds(const std::vector<Edge>& edges, CUgraphNode* nodes, CUgraphEdgeData* data,
                  std::size_t* count) {
  Require(count != nullptr && (nodes != nullptr || data == nullptr));
  if (nodes == nullptr) return Answer(count, edges.size());
  for (std::size_t i = 0; i < *count; ++i) {
    const Edge edge = i < edges.size() ? edges[i] : Edge{};
    Require(data != nullptr || IsPlain(edge.data), CUDA_ERROR_LOSSY_QUERY);
    nodes[i] = HandleOf(edge.from);
    if (data != nullptr) data[i] = edge.data;
  }
  return Answer(count, std::min(*count, edges.size()));
}

template <bool kRootsOnly>
CUresult GraphGetNodes(CUgraph graph, CUgraphNode* nodes, std::size_t* count) {
  std::vector<Edge> found;
  for (const auto& node : GetGraph(graph).nodes) {
    if (!kRootsOnly || node->dependencies.empty()) found.push_back({node.get()});
  }
  return ListEnds(found, nodes, nullptr, count);
}

CUresult NodeGetDependencies(CUgraphNode node, CUgraphNode* nodes, CUgraphEdgeData* data,
                             std::size_t* count) {
  return ListEnds(GetNode(node).dependencies, nodes, data, count);
}

CUresult NodeGetDependenciesV1(CUgraphNode node, CUgraphNode* nodes, std::size_t* count) {
  return NodeGetDependencies(node, nodes, nullptr, count);
}

CUresult GraphGetEdges(CUgraph graph, CUgraphNode* from, CUgraphNode* to, CUgraphEdgeData* data,
                       std::size_t* count) {
  Require(count != nullptr && (from == nullptr) == (to == nullptr));
  std::vector<Edge> sources;
  std::vector<Edge> targets;
  for (const auto& node : GetGraph(graph).nodes) {
    std::ranges::copy(node->dependencies, std::back_inserter(sources));
    targets.resize(sources.size(), {node.get()});
  }
  std::size_t room = *count;
  ListEnds(targets, to, nullptr, &room);
  return ListEnds(sources, from, data, count);
}

CUresult GraphGetEdgesV1(CUgraph graph, CUgraphNode* from, CUgraphNode* to, std::size_t* count) {
  return GraphGetEdges(graph, from, to, nullptr, count);
}

CUresult GraphAddDependencies(CUgraph handle, const CUgraphNode* from, const CUgraphNode* to,
                              const CUgraphEdgeData* data, std::size_t count) {
  const Graph& graph = GetGraph(handle);
  Require(count == 0 || (from != nullptr && to != nullptr));
  for (std::size_t i = 0; i < count; ++i) {
    Node& target = GetNode(to[i]);
    const Edge edge = EdgesFrom(graph, from + i, data == nullptr ? nullptr : data + i, 1).front();
    Require(target.graph == &graph && edge.from != &target &&
            std::ranges::count(target.dependencies, edge.from, &Edge::from) == 0);
    RequireFits(edge, target.action);
    target.dependencies.push_back(edge);
  }
  return CUDA_SUCCESS;
}

CUresult GraphAddDependenciesV1(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                std::size_t count) {
  return GraphAddDependencies(graph, from, to, nullptr, count);
}

}  // namespace

SIMGPU_EXPORT(cuGraphCreate, , 10000, kInit, GraphCreate, 2)
SIMGPU_EXPORT(cuGraphClone, , 10000, kInit, GraphClone, 2)
SIMGPU_EXPORT(cuGraphDestroy, , 10000, kInit, GraphDestroy, 1)
SIMGPU_EXPORT(cuGraphNodeFindInClone, , 10000, kInit, NodeFindInClone, 3)
SIMGPU_EXPORT(cuGraphNodeGetType, , 10000, kInit, NodeGetType, 2)
SIMGPU_EXPORT(cuGraphGetNodes, , 10000, kInit, GraphGetNodes<false>, 3)
SIMGPU_EXPORT(cuGraphGetRootNodes, , 10000, kInit, GraphGetNodes<true>, 3)
SIMGPU_EXPORT(cuGraphNodeGetDependencies, , 10000, kInit, NodeGetDependenciesV1, 3)
SIMGPU_EXPORT(cuGraphNodeGetDependencies, _v2, 12030, kInit, NodeGetDependencies, 4)
SIMGPU_EXPORT(cuGraphGetEdges, , 10000, kInit, GraphGetEdgesV1, 4)
SIMGPU_EXPORT(cuGraphGetEdges, _v2, 12030, kInit, GraphGetEdges, 5)
SIMGPU_EXPORT(cuGraphAddDependencies, , 10000, kInit, GraphAddDependenciesV1, 4)
SIMGPU_EXPORT(cuGraphAddDependencies, _v2, 12030, kInit, GraphAddDependencies, 5)

}  // namespace simgpu
