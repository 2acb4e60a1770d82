// A graph's structure: its nodes and their edges.
#pragma once

#include <span>
#include <vector>

#include "tests/simgpu/driver/actions.h"

namespace simgpu {

// Its handle is its address, which a later node may get again.
struct Node {
  Node(Graph& graph, Action action);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  CUgraphNodeType type() const;
  // The graph inside a child or conditional node, or null.
  Graph* nested() const;
  template <typename Kind>
  Kind& As() {
    Require(std::holds_alternative<Kind>(action));
    return std::get<Kind>(action);
  }

  Graph* graph;
  Action action;
  std::vector<Edge> dependencies;  // In the order given.
  std::uint64_t id;                // Never reused.
  std::uint64_t origin = 0;        // The id of the node that it is a copy of.
  bool enabled = true;
};

struct Graph {
  Graph();
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  Node& Add(Action action, std::vector<Edge> dependencies);
  // Copies nested graphs too.
  std::shared_ptr<Graph> Clone() const;
  // Each node after its dependencies. Throws if they form a cycle.
  std::vector<Node*> Sorted() const;
  // The nodes that none depends on, in order of creation.
  std::vector<Node*> Sinks() const;
  // Its nodes, and those of the graphs inside it.
  std::vector<Node*> AllNodes() const;
  // Whether it has a node that rules out clones and second executables.
  bool Unique() const;

  std::vector<std::unique_ptr<Node>> nodes;  // In order of creation.
  std::vector<std::shared_ptr<void>> user_objects;
  std::vector<CUgraphConditionalHandle> conditions;
  std::weak_ptr<void> instance;  // The last executable made from it.
  bool capturing = false;
};

inline CUgraph HandleOf(Graph* graph) { return reinterpret_cast<CUgraph>(graph); }
inline CUgraphNode HandleOf(Node* node) { return reinterpret_cast<CUgraphNode>(node); }
Graph& GetGraph(CUgraph handle);
Node& GetNode(CUgraphNode handle);
// The graphs that the program must destroy. Nested ones belong to their nodes.
Handles<CUgraph, Graph>& OwnedGraphs();

inline bool IsPlain(const CUgraphEdgeData& data) {
  return data.from_port == 0 && data.to_port == 0 && data.type == 0;
}
// Edges from distinct nodes of `graph`. `data` may be null.
std::vector<Edge> EdgesFrom(const Graph& graph, const CUgraphNode* nodes,
                            const CUgraphEdgeData* data, std::size_t count);
// Only an edge between two kernels may have data.
void RequireFits(const Edge& edge, const Action& to);

// What a conditional handle stands for. Never freed.
struct Condition {
  unsigned value = 0;
  unsigned initial = 0;
  bool resets = false;  // Each launch begins with `initial`.
  bool used = false;
};
CUgraphConditionalHandle NewCondition(Condition condition);
Condition& GetCondition(CUgraphConditionalHandle handle);

}  // namespace simgpu
