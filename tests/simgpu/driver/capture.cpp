#include "tests/simgpu/driver/capture.h"

#include <map>

#include "tests/simgpu/driver/entry.h"
#include "tests/simgpu/driver/modules.h"
#include "tests/simgpu/driver/scheduler.h"

namespace simgpu {
namespace {

struct Graphs {
  std::vector<std::shared_ptr<Capture>> captures;
  Handles<CUgraph, Graph> graphs;
  Handles<CUgraphExec, Graph> executables;
  // The program's references to each user object.
  std::multimap<CUuserObject, std::shared_ptr<void>> user_objects;
  std::uint64_t last_capture_id = 0;
};

Graphs& TheGraphs() {
  static auto* const kGraphs = new Graphs;
  return *kGraphs;
}

void Invalidate(Capture& capture) {
  if (!capture.invalidated) ++Sim().stats.invalidated_captures;
  capture.invalidated = true;
}

template <typename Predicate>
void RequireNoCapture(CUresult code, Predicate conflicts) {
  bool found = false;
  for (const auto& capture : TheGraphs().captures) {
    if (!conflicts(*capture)) continue;
    Invalidate(*capture);
    found = true;
  }
  Require(!found, code);
}

// Using the legacy stream would make it depend on a blocking stream that is capturing.
bool ImplicitlyJoins(const Stream& stream, const Capture& capture) {
  return &stream == stream.context->legacy.get() &&
         std::ranges::any_of(capture.streams, [&](const StreamPtr& member) {
           return member->context == stream.context && member->blocking();
         });
}

void RequireNoImplicitJoin(const Stream& stream) {
  RequireNoCapture(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                   [&](const Capture& capture) { return ImplicitlyJoins(stream, capture); });
}

void Close(const std::shared_ptr<Capture>& capture) {
  for (const StreamPtr& stream : capture->streams) {
    stream->capture = nullptr;
    stream->captured.clear();
  }
  capture->streams.clear();
  std::erase(TheGraphs().captures, capture);
  // cuStreamGetCaptureInfo may have given out its handle.
  TheGraphs().graphs.Remove(reinterpret_cast<CUgraph>(capture->graph.get()));
  capture->graph = std::make_shared<Graph>();  // Events may outlive the capture.
}

CUresult StreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  const StreamPtr stream = GetStream(handle);
  Require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
  Require(stream != stream->context->legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  Require(stream->capture == nullptr, CUDA_ERROR_ILLEGAL_STATE);
  stream->capture = std::make_shared<Capture>(Capture{
      mode, &ThisThread(), {stream}, std::make_shared<Graph>(), ++TheGraphs().last_capture_id});
  TheGraphs().captures.push_back(stream->capture);
  return CUDA_SUCCESS;
}

CUresult StreamBeginCaptureV1(CUstream handle) {
  return StreamBeginCapture(handle, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

CUresult StreamEndCapture(CUstream handle, CUgraph* graph) {
  const StreamPtr stream = GetStream(handle);
  const std::shared_ptr<Capture> capture = stream->capture;
  Require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
  Require(capture->streams.front() == stream, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  Require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == &ThisThread(),
          CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
  std::size_t joined = 0;
  for (const auto& [member, nodes] : stream->captured) joined += nodes;
  const std::shared_ptr<Graph> captured = capture->graph;
  Close(capture);
  Answer(graph, nullptr);
  Require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  Require(joined == captured->nodes.size(), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
  return Answer(graph, TheGraphs().graphs.Add(captured));
}

CUresult StreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  const StreamPtr stream = GetStream(handle);
  for (const auto& capture : TheGraphs().captures) {
    Require(!ImplicitlyJoins(*stream, *capture), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
  if (stream->capture == nullptr) return Answer(status, CU_STREAM_CAPTURE_STATUS_NONE);
  return Answer(status, stream->capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                                     : CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

CUresult ThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  Require(mode != nullptr && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
  std::swap(*mode, ThisThread().capture_mode);
  return CUDA_SUCCESS;
}

std::shared_ptr<Graph> GetGraph(CUgraph handle) {
  return TheGraphs().graphs.Get(handle, CUDA_ERROR_INVALID_VALUE);
}

// A node's handle is its position, counted from one.
CUgraphNode NodeHandle(std::size_t position) { return reinterpret_cast<CUgraphNode>(position); }

CUresult StreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                              CUgraph* graph, const CUgraphNode** dependencies,
                              const CUgraphEdgeData** edges, std::size_t* count) {
  static constexpr CUgraphEdgeData kPlainEdge{};
  StreamIsCapturing(handle, status);
  if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return CUDA_SUCCESS;
  Capture& capture = *GetStream(handle)->capture;
  capture.last_node = NodeHandle(capture.graph->nodes.size());
  if (id != nullptr) *id = capture.id;
  if (graph != nullptr) *graph = TheGraphs().graphs.Add(capture.graph);
  if (dependencies != nullptr) *dependencies = &capture.last_node;
  if (edges != nullptr) *edges = &kPlainEdge;
  if (count != nullptr) *count = capture.graph->nodes.empty() ? 0 : 1;
  return CUDA_SUCCESS;
}

CUresult StreamGetCaptureInfoV2(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode** dependencies,
                                std::size_t* count) {
  return StreamGetCaptureInfo(handle, status, id, graph, dependencies, nullptr, count);
}

CUresult StreamGetCaptureInfoV1(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id) {
  return StreamGetCaptureInfoV2(handle, status, id, nullptr, nullptr, nullptr);
}

CUresult GraphClone(CUgraph* clone, CUgraph original) {
  Require(clone != nullptr);
  return Answer(clone, TheGraphs().graphs.Add(std::make_shared<Graph>(*GetGraph(original))));
}

CUresult GraphCreate(CUgraph* graph, unsigned flags) {
  Require(graph != nullptr && flags == 0);
  return Answer(graph, TheGraphs().graphs.Add(std::make_shared<Graph>()));
}

CUresult GraphAddKernelNode(CUgraphNode* node, CUgraph handle, const CUgraphNode* /*dependencies*/,
                            std::size_t /*count*/, const CUDA_KERNEL_NODE_PARAMS_v2* kernel) {
  Require(node != nullptr && kernel != nullptr);
  const std::shared_ptr<Graph> graph = GetGraph(handle);
  graph->nodes.push_back(KernelWork(
      kernel->func != nullptr ? kernel->func : reinterpret_cast<CUfunction>(kernel->kern),
      {kernel->gridDimX, kernel->gridDimY, kernel->gridDimZ, kernel->blockDimX, kernel->blockDimY,
       kernel->blockDimZ},
      kernel->kernelParams, kernel->extra));
  return Answer(node, NodeHandle(graph->nodes.size()));
}

CUresult GraphGetNodes(CUgraph handle, CUgraphNode* nodes, std::size_t* count) {
  Require(count != nullptr);
  const std::size_t size = GetGraph(handle)->nodes.size();
  *count = nodes == nullptr ? size : std::min(size, *count);
  for (std::size_t i = 0; nodes != nullptr && i < *count; ++i) nodes[i] = NodeHandle(i + 1);
  return CUDA_SUCCESS;
}

CUresult GraphInstantiate(CUgraphExec* executable, CUgraph handle, unsigned long long /*flags*/) {
  Require(executable != nullptr);
  return Answer(executable,
                TheGraphs().executables.Add(std::make_shared<Graph>(*GetGraph(handle))));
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

CUresult GraphLaunch(CUgraphExec handle, CUstream stream_handle) {
  const auto graph = TheGraphs().executables.Get(handle, CUDA_ERROR_INVALID_VALUE);
  const StreamPtr stream = GetStream(stream_handle);
  ThisThread().launches = true;
  for (const Work& node : graph->nodes) Submit(stream, node);
  return CUDA_SUCCESS;
}

CUresult UserObjectCreate(CUuserObject* object, void* data, CUhostFn destroy, unsigned count,
                          unsigned flags) {
  Require(object != nullptr && destroy != nullptr && count > 0 &&
          flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  const std::shared_ptr<void*> shared(new void*(data), [destroy](void** held) {
    destroy(*held);
    delete held;
  });
  *object = reinterpret_cast<CUuserObject>(shared.get());
  for (; count > 0; --count) TheGraphs().user_objects.emplace(*object, shared);
  return CUDA_SUCCESS;
}

CUresult UserObjectRelease(CUuserObject object, unsigned count) {
  auto& references = TheGraphs().user_objects;
  Require(count > 0 && references.count(object) >= count);
  for (; count > 0; --count) references.erase(references.find(object));
  return CUDA_SUCCESS;
}

CUresult GraphRetainUserObject(CUgraph handle, CUuserObject object, unsigned count,
                               unsigned flags) {
  const auto& references = TheGraphs().user_objects;
  Require(count > 0 && flags <= CU_GRAPH_USER_OBJECT_MOVE && references.contains(object));
  GetGraph(handle)->user_objects.push_back(references.find(object)->second);
  return flags == CU_GRAPH_USER_OBJECT_MOVE ? UserObjectRelease(object, count) : CUDA_SUCCESS;
}

CUresult GraphDestroy(CUgraph handle) {
  return TheGraphs().graphs.Remove(handle, CUDA_ERROR_INVALID_VALUE);
}

CUresult GraphExecDestroy(CUgraphExec handle) {
  return TheGraphs().executables.Remove(handle, CUDA_ERROR_INVALID_VALUE);
}

}  // namespace

bool Captured(Stream& stream, const Work& work) {
  RequireNoImplicitJoin(stream);
  if (stream.capture == nullptr) return false;
  Require(!stream.capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  if (work.kind != Work::Kind::kMarker) {
    stream.capture->graph->nodes.push_back(work);
    ++stream.captured[&stream];
  }
  return true;
}

void JoinCapture(const StreamPtr& stream, const Event& event) {
  if (event.capture == nullptr) {
    if (event.marker == nullptr) return;
    Invalidate(*stream->capture);
    throw Error{CUDA_ERROR_STREAM_CAPTURE_ISOLATION};
  }
  Require(!event.capture->streams.empty());
  if (stream == stream->context->legacy) {
    Invalidate(*event.capture);
    throw Error{CUDA_ERROR_STREAM_CAPTURE_IMPLICIT};
  }
  if (stream->capture == nullptr) {
    stream->capture = event.capture;
    event.capture->streams.push_back(stream);
  } else if (stream->capture != event.capture) {
    Invalidate(*stream->capture);
    Invalidate(*event.capture);
    throw Error{CUDA_ERROR_STREAM_CAPTURE_MERGE};
  }
  for (const auto& [member, nodes] : event.captured) {
    stream->captured[member] = std::max(stream->captured[member], nodes);
  }
}

void RequireUnsafeCallsAllowed() {
  const Thread& thread = ThisThread();
  if (thread.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  RequireNoCapture(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&](const Capture& capture) {
    if (capture.thread == &thread) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
           thread.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

void RequireNotCapturing(const Stream& stream) {
  RequireNoImplicitJoin(stream);
  RequireNoCapture(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                   [&](const Capture& capture) { return &capture == stream.capture.get(); });
}

void RequireNotCapturing(const Context& context) {
  RequireNoCapture(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [&](const Capture& capture) {
    return capture.streams.front()->context == &context;
  });
}

void RequireNotCaptured(const Event& event) {
  if (event.capture == nullptr) return;
  if (!event.capture->streams.empty()) Invalidate(*event.capture);
  throw Error{CUDA_ERROR_CAPTURED_EVENT};
}

void AbandonCaptures(const Context& context) {
  for (const auto& capture : std::vector(TheGraphs().captures)) {
    if (capture->streams.front()->context == &context) Close(capture);
  }
}

SIMGPU_EXPORT_TWINS(cuStreamBeginCapture, , _ptsz, 10000, kInit, StreamBeginCaptureV1, 1)
SIMGPU_EXPORT_TWINS(cuStreamBeginCapture, _v2, _ptsz, 10010, kInit, StreamBeginCapture, 2)
SIMGPU_EXPORT_TWINS(cuStreamEndCapture, , _ptsz, 10000, kInit, StreamEndCapture, 2)
SIMGPU_EXPORT_TWINS(cuStreamIsCapturing, , _ptsz, 10000, kInit, StreamIsCapturing, 2)
SIMGPU_EXPORT_TWINS(cuStreamGetCaptureInfo, , _ptsz, 10010, kInit, StreamGetCaptureInfoV1, 3)
SIMGPU_EXPORT_TWINS(cuStreamGetCaptureInfo, _v2, _ptsz, 11030, kInit, StreamGetCaptureInfoV2, 6)
SIMGPU_EXPORT_TWINS(cuStreamGetCaptureInfo, _v3, _ptsz, 12030, kInit, StreamGetCaptureInfo, 7)
SIMGPU_EXPORT(cuThreadExchangeStreamCaptureMode, , 10010, kInit, ThreadExchangeStreamCaptureMode, 1)
SIMGPU_EXPORT(cuGraphCreate, , 10000, kInit, GraphCreate, 2)
SIMGPU_EXPORT(cuGraphAddKernelNode, _v2, 12000, kContext, GraphAddKernelNode, 5)
SIMGPU_EXPORT(cuGraphGetNodes, , 10000, kInit, GraphGetNodes, 3)
SIMGPU_EXPORT(cuGraphClone, , 10000, kInit, GraphClone, 2)
SIMGPU_EXPORT(cuGraphInstantiate, , 10000, kContext, GraphInstantiateWithLog, 5)
SIMGPU_EXPORT(cuGraphInstantiate, _v2, 11000, kContext, GraphInstantiateWithLog, 5)
SIMGPU_EXPORT_TWINS(cuGraphInstantiateWithParams, , _ptsz, 12000, kContext,
                    GraphInstantiateWithParams, 3)
SIMGPU_EXPORT(cuGraphInstantiateWithFlags, , 11040, kContext, GraphInstantiate, 3)
SIMGPU_EXPORT_TWINS(cuGraphLaunch, , _ptsz, 10000, kContext, GraphLaunch, 2)
SIMGPU_EXPORT(cuUserObjectCreate, , 11030, kInit, UserObjectCreate, 5)
SIMGPU_EXPORT(cuUserObjectRelease, , 11030, kInit, UserObjectRelease, 2)
SIMGPU_EXPORT(cuGraphRetainUserObject, , 11030, kInit, GraphRetainUserObject, 4)
SIMGPU_EXPORT(cuGraphDestroy, , 10000, kInit, GraphDestroy, 1)
SIMGPU_EXPORT(cuGraphExecDestroy, , 10000, kInit, GraphExecDestroy, 1)

}  // namespace simgpu
