// Launching an executable. Its nodes become operations as they stand at the launch. One chain of
// them goes on the launch's stream, and each other branch on a stream of its own.
#include "tests/simgpu/driver/capture.h"
#include "tests/simgpu/driver/entry.h"
#include "tests/simgpu/driver/executable.h"
#include "tests/simgpu/driver/memory.h"
#include "tests/simgpu/driver/scheduler.h"

namespace simgpu {
namespace {

Work WorkOf(const Node& node);

Work BoundWork(const Binding& binding, const Work& work) {
  return {work.kind, [binding, run = work.run](const Operation& operation, Nanos ready) {
            Require(!binding.Stale(), CUDA_ERROR_ILLEGAL_ADDRESS);
            return run(operation, ready);
          }};
}

Work WritesWork(const WritesAction& action) {
  return {Work::Kind::kDevice, [action](const Operation& operation, Nanos ready) {
            for (const CUstreamBatchMemOpParams& each : action.writes) {
              const auto& write = each.writeValue;
              const std::size_t size = write.operation == CU_STREAM_MEM_OP_WRITE_VALUE_64 ? 8 : 4;
              const auto pieces = Resolve(*action.context, Agent::kCopy, write.address, size,
                                          Access::kWrite, operation.sequence);
              std::memcpy(pieces.front().data, &write.value64, pieces.front().size);
            }
            return ready;
          }};
}

void AppendWork(const Graph& graph, std::vector<Work>& list) {
  for (const Node* node : graph.Sorted()) {
    if (node->type() == CU_GRAPH_NODE_TYPE_GRAPH) {
      AppendWork(*node->nested(), list);
    } else if (Work work = WorkOf(*node); work.run) {
      list.push_back(std::move(work));
    }
  }
}

// One operation, which runs the body's nodes one after another.
Work ConditionalWork(const ConditionalAction& action) {
  std::vector<Work> body;
  AppendWork(*action.body, body);
  return {Work::Kind::kDevice, [body, &condition = GetCondition(action.handle),
                                loops = action.loops](const Operation& operation, Nanos time) {
            for (bool again = true; again && condition.value != 0; again = loops) {
              for (const Work& work : body) time = work.run(operation, time);
            }
            return time;
          }};
}

Work UncountedWork(const Action& action) {
  if (const auto* kernel = std::get_if<KernelAction>(&action)) return KernelWork(*kernel);
  if (const auto* copy = std::get_if<CopyAction>(&action)) {
    return BoundWork(copy->binding, copy->work);
  }
  if (const auto* set = std::get_if<MemsetAction>(&action)) {
    return BoundWork(set->binding, set->work);
  }
  if (const auto* host = std::get_if<HostAction>(&action)) return HostWork(*host);
  if (const auto* writes = std::get_if<WritesAction>(&action)) return WritesWork(*writes);
  if (const auto* branch = std::get_if<ConditionalAction>(&action)) return ConditionalWork(*branch);
  return {};
}

// A marker, for a node that only orders others.
Work WorkOf(const Node& node) {
  Work work = node.enabled ? UncountedWork(node.action) : Work{};
  if (!work.run) return work;
  return {work.kind, [run = std::move(work.run)](const Operation& operation, Nanos ready) {
            ++Sim().stats.graph_nodes_run;
            return run(operation, ready);
          }};
}

// Null if any will do.
Context* ContextOf(const Action& action) {
  return std::visit(
      [](const auto& kind) -> Context* {
        if constexpr (requires { kind.context; }) return kind.context;
        return nullptr;
      },
      action);
}

class GraphLaunch {
 public:
  explicit GraphLaunch(StreamPtr stream) : stream_(std::move(stream)) {}

  // Returns the operation that ends it.
  OperationPtr Run(const Graph& graph, const OperationPtr& previous) {
    Spend(static_cast<Nanos>(Config().submit_ns));
    Hold(graph);
    for (const Node* node : graph.AllNodes()) {
      if (node->nested() != nullptr) Hold(*node->nested());
      if (const auto* free = std::get_if<FreeAction>(&node->action)) held_.push_back(free->backing);
    }
    const auto begin = [conditions = conditions_](const Operation&, Nanos ready) {
      for (Condition* condition : conditions) condition->value = condition->initial;
      return ready;
    };
    const OperationPtr first = Submit(stream_, {Work::Kind::kMarker, begin}, {previous});
    const Point last = Issue(graph, {first, stream_});
    const auto end = [held = std::move(held_)](const Operation&, Nanos ready) { return ready; };
    return Submit(stream_, {Work::Kind::kMarker, end}, {last.operation});
  }

 private:
  // An operation forgets its stream once it is done.
  struct Point {
    OperationPtr operation;
    StreamPtr lane;
  };

  void Hold(const Graph& graph) {
    std::ranges::copy(graph.user_objects, std::back_inserter(held_));
    for (const CUgraphConditionalHandle handle : graph.conditions) {
      if (GetCondition(handle).resets) conditions_.push_back(&GetCondition(handle));
    }
  }

  Point Issue(const Graph& graph, const Point& start) {
    std::unordered_map<const Node*, Point> ends;
    for (const Node* node : graph.Sorted()) {
      std::vector<Point> after;
      after.reserve(node->dependencies.size());
      for (const Edge& edge : node->dependencies) after.push_back(ends[edge.from]);
      if (after.empty()) after.push_back(start);
      ends[node] = Issue(*node, after);
    }
    std::vector<Point> sinks;
    for (const Node* sink : graph.Sinks()) sinks.push_back(ends[sink]);
    return sinks.empty() ? start : Join(sinks);
  }

  Point Issue(const Node& node, std::vector<Point> after) {
    if (node.type() == CU_GRAPH_NODE_TYPE_GRAPH) return Issue(*node.nested(), Join(after));
    if (const auto* wait = std::get_if<WaitAction>(&node.action)) {
      after.push_back({wait->event->marker, nullptr});
    }
    Point point = Place(WorkOf(node), ContextOf(node.action), after);
    if (const auto* record = std::get_if<RecordAction>(&node.action)) {
      record->event->marker = point.operation;
      record->event->capture = nullptr;
    }
    return point;
  }

  Point Join(const std::vector<Point>& points) {
    return points.size() == 1 ? points.front() : Place({}, nullptr, points);
  }

  // It continues the lane of a dependency, if nothing else has.
  Point Place(Work work, Context* context, const std::vector<Point>& after) {
    if (context == nullptr) context = stream_->context;
    StreamPtr lane;
    std::vector<OperationPtr> dependencies;
    for (const auto& [operation, its_lane] : after) {
      if (operation != nullptr) dependencies.push_back(operation);
      if (lane == nullptr && its_lane != nullptr && its_lane->tail == operation &&
          its_lane->context == context) {
        lane = its_lane;
      }
    }
    if (lane == nullptr) {
      lane = NewStream(*context, CU_STREAM_NON_BLOCKING, stream_->priority);
      lane->destroyed = true;
    }
    return {Enqueue(lane, std::move(work), std::move(dependencies)), lane};
  }

  StreamPtr stream_;
  std::vector<std::shared_ptr<void>> held_;  // Until the launch has run.
  std::vector<Condition*> conditions_;
};

CUresult LaunchGraph(CUgraphExec handle, CUstream stream_handle) {
  const auto executable = GetExecutable(handle);
  const StreamPtr stream = GetStream(stream_handle);
  RequireNotCapturing(*stream);
  ThisThread().launches = true;
  executable->last_launch = GraphLaunch(stream).Run(*executable->graph, executable->last_launch);
  ++Sim().stats.graph_launches;
  return CUDA_SUCCESS;
}

}  // namespace

SIMGPU_EXPORT_TWINS(cuGraphLaunch, , _ptsz, 10000, kContext, LaunchGraph, 2)

}  // namespace simgpu
