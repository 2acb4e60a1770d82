// What CUDA documents of graphs, as far as forefetch relies on it.
#include "tests/simgpu/programs/conformance_graphs.h"

#include <atomic>
#include <chrono>
#include <thread>

namespace conformance {
namespace {

// *to = the cluster's width.
constexpr const char* kClusterPtx = R"(
.version 7.8
.target sm_90
.address_size 64
.visible .entry cluster_width(.param .u64 to) {
  .reg .u32 %width;
  .reg .u64 %to, %wide;
  ld.param.u64 %to, [to];
  mov.u32 %width, %cluster_nctaid.x;
  cvt.u64.u32 %wide, %width;
  st.volatile.u64 [%to], %wide;
  ret;
}
)";

void ClusterWidth(simgpu::Gpu& gpu, Word* to) {
  gpu.Write(to, 1).front() = gpu.geometry().cluster[0];
}

// Clusters and programmatic launches begin with Hopper.
bool IsHopper() {
  int major = 0;
  OK(CU(cuDeviceGetAttribute)(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0));
  return major >= 9;
}

CUgraphNodeType TypeOf(CUgraphNode node) {
  CUgraphNodeType type{};
  OK(CU(cuGraphNodeGetType)(node, &type));
  return type;
}

// The graph's only node of that type.
CUgraphNode Only(CUgraph graph, CUgraphNodeType type) {
  Nodes nodes = NodesOf(graph);
  std::erase_if(nodes, [type](CUgraphNode node) { return TypeOf(node) != type; });
  EXPECT(nodes.size(), 1);
  return nodes.front();
}

std::size_t CountDependencies(CUgraphNode node) {
  std::size_t count = 0;
  OK(CU(cuGraphNodeGetDependencies_v2)(node, nullptr, nullptr, &count));
  return count;
}

void Count(void* counter) { ++*static_cast<std::atomic<int>*>(counter); }

void CapturesForkAndJoin(Fixture& f) {
  static std::atomic<int> calls = 0;
  f.Put(f.plain + 8, 0);
  CUgraph graph = Captured(f, [&] {
    f.Add(f.plain, f.plain, 1);
    OK(CU(cuEventRecord)(f.event, f.stream));
    OK(CU(cuStreamWaitEvent)(f.other, f.event, 0));
    OK(CU(cuMemsetD32Async)(f.plain + 8, 7, 1, f.other));
    OK(CU(cuMemcpyDtoDAsync)(f.plain + 16, f.plain, 8, f.stream));
    OK(CU(cuEventRecord)(f.event, f.other));
    OK(CU(cuStreamWaitEvent)(f.stream, f.event, 0));
    OK(CU(cuLaunchHostFunc)(f.stream, Count, &calls));
  });
  EXPECT(NodesOf(graph).size(), 4);
  EXPECT(CountDependencies(Only(graph, CU_GRAPH_NODE_TYPE_KERNEL)), 0);
  EXPECT(CountDependencies(Only(graph, CU_GRAPH_NODE_TYPE_MEMCPY)), 1);
  EXPECT(CountDependencies(Only(graph, CU_GRAPH_NODE_TYPE_MEMSET)), 1);
  EXPECT(CountDependencies(Only(graph, CU_GRAPH_NODE_TYPE_HOST)), 2);
  CUgraphExec executable = Instantiate(graph);
  OK(CU(cuGraphDestroy)(graph));
  OK(CU(cuGraphUpload)(executable, f.stream));
  EXPECT(f.Get(f.plain), 0);
  EXPECT(After(f, executable, f.plain + 16), 1);
  EXPECT(f.Get(f.plain + 8), 7);
  EXPECT(calls.load(), 1);
}

// What the nodes give back is enough to issue them as stream calls.
void NodesCanBeIssuedByHand(Fixture& f) {
  f.Put(f.plain + 8, 0);
  CUgraph graph = Captured(f, [&] {
    OK(CU(cuMemsetD16Async)(f.plain, 5, 1, f.stream));
    f.Add(f.plain, f.plain, 2);
    OK(CU(cuMemcpyAsync)(f.plain + 8, f.plain, 8, f.stream));
  });
  CUDA_MEMSET_NODE_PARAMS set{};
  CUDA_KERNEL_NODE_PARAMS kernel{};
  CUDA_MEMCPY3D copy{};
  OK(CU(cuGraphMemsetNodeGetParams)(Only(graph, CU_GRAPH_NODE_TYPE_MEMSET), &set));
  OK(CU(cuGraphKernelNodeGetParams)(Only(graph, CU_GRAPH_NODE_TYPE_KERNEL), &kernel));
  OK(CU(cuGraphMemcpyNodeGetParams)(Only(graph, CU_GRAPH_NODE_TYPE_MEMCPY), &copy));
  EXPECT(set.elementSize, 2);
  EXPECT(set.height, 1);
  OK(CU(cuMemsetD16Async)(set.dst, set.value, set.width, f.stream));
  OK(CU(cuLaunchKernel)(kernel.func, kernel.gridDimX, 1, 1, kernel.blockDimX, 1, 1, 0, f.stream,
                        kernel.kernelParams, kernel.extra));
  OK(CU(cuMemcpy3DAsync)(&copy, f.stream));
  EXPECT(f.Get(f.plain + 8), 7);
}

void CopiesHaveThreeDimensions(Fixture& f) {
  OK(CU(cuMemsetD8Async)(f.plain, 0, 16384, f.stream));
  f.Put(f.plain + 512 * (1 * 4 + 1), 9);
  CUDA_MEMCPY3D copy = WordCopy(f.plain + 8192, f.plain);
  copy.Height = copy.Depth = copy.dstHeight = 2;
  copy.srcHeight = 4;
  copy.srcPitch = copy.dstPitch = 512;
  copy.dstXInBytes = 8;
  CUgraph graph = Captured(f, [&] { OK(CU(cuMemcpy3DAsync)(&copy, f.stream)); });
  EXPECT(After(f, Instantiate(graph), f.plain + 8192 + 512 * (1 * 2 + 1) + 8), 9);
}

void ProgrammaticLaunchesMakeEdges(Fixture& f) {
  if (!IsHopper()) return;
  CUgraph graph = Captured(f, [&] {
    f.Add(f.plain + 8, f.plain, 1);
    CUlaunchAttribute attribute{};
    attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{1, 1, 1, 1, 1, 1, 0, f.stream, &attribute, 1};
    Addition second(f, f.plain + 16, f.plain, 2);
    OK(CU(cuLaunchKernelEx)(&config, f.function, second.arguments.data(), nullptr));
  });
  const Nodes nodes = NodesOf(graph);
  EXPECT(nodes.size(), 2);
  CUgraphNode from = nullptr;
  CUgraphEdgeData edge{};
  std::size_t count = 1;
  OK(CU(cuGraphNodeGetDependencies_v2)(nodes[1], &from, &edge, &count));
  EXPECT(from == nodes[0], true);
  EXPECT(edge.type, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC);
  EXPECT(edge.from_port, CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC);
  EXPECT(CU(cuGraphNodeGetDependencies_v2)(nodes[1], &from, nullptr, &count),
         CUDA_ERROR_LOSSY_QUERY);
  EXPECT(After(f, Instantiate(graph), f.plain + 16), 2);
}

void KernelsKeepTheirAttributes(Fixture& f) {
  if (!IsHopper()) return;
  CUmodule module = nullptr;
  Addition launch(f, f.plain, 0, 0);  // Only its first argument is read.
  CUDA_KERNEL_NODE_PARAMS& kernel = launch.parameters;
  OK(CU(cuModuleLoadData)(&module, kClusterPtx));
  OK(CU(cuModuleGetFunction)(&kernel.func, module, "cluster_width"));
  kernel.gridDimX = 4;
  CUlaunchAttribute cluster{};
  cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  cluster.value.clusterDim = {2, 1, 1};
  CUgraph captured = Captured(f, [&] {
    const CUlaunchConfig config{4, 1, 1, 1, 1, 1, 0, f.stream, &cluster, 1};
    OK(CU(cuLaunchKernelEx)(&config, kernel.func, kernel.kernelParams, nullptr));
  });
  CUlaunchAttributeValue value{};
  OK(CU(cuGraphKernelNodeGetAttribute)(Only(captured, CU_GRAPH_NODE_TYPE_KERNEL), cluster.id,
                                       &value));
  EXPECT(value.clusterDim.x, 2);
  EXPECT(After(f, Instantiate(captured), f.plain), 2);

  CUgraph built = NewGraph();
  CUgraphNode node = AddKernel(built, {}, launch);
  value.clusterDim.x = 4;
  OK(CU(cuGraphKernelNodeSetAttribute)(node, cluster.id, &value));
  EXPECT(After(f, Instantiate(built), f.plain), 4);
}

void KernelNodesNeedNothingMappedUntilTheyRun(Fixture& f) {
  CUgraph graph = NewGraph();
  AddKernel(graph, {}, {f, f.range, f.plain, 6});
  CUgraphExec executable = Instantiate(graph);
  for (int i = 0; i < 2; ++i) {
    Map(f.range, {Create()});
    f.Put(f.range, 0);
    EXPECT(After(f, executable, f.range), 6);
    OK(CU(cuMemUnmap)(f.range, kChunk));
  }
}

void LaunchesOfOneExecutableTakeTurns(Fixture& f) {
  CUgraph graph = NewGraph();
  CUgraphNode read = AddKernel(graph, {}, {f, f.plain + 8, f.plain, 1});
  AddKernel(graph, {read}, {f, f.plain, f.plain + 8, 0, kSlow / 10});
  CUgraphExec executable = Instantiate(graph);
  OK(CU(cuGraphLaunch)(executable, f.other));
  EXPECT(After(f, executable, f.plain), 2);
}

void ChildGraphsAreCloned(Fixture& f) {
  CUgraph child = NewGraph();
  CUgraphNode inner = AddKernel(child, {}, {f, f.plain, f.plain, 1});
  CUgraph graph = NewGraph();
  CUgraphNode node = nullptr;
  OK(CU(cuGraphAddChildGraphNode)(&node, graph, nullptr, 0, child));
  OK(CU(cuStreamBeginCaptureToGraph)(f.stream, graph, &node, nullptr, 1,
                                     CU_STREAM_CAPTURE_MODE_RELAXED));
  f.Add(f.plain + 8, f.plain, 0);
  OK(CU(cuStreamEndCapture)(f.stream, &graph));
  OK(CU(cuGraphKernelNodeSetParams)(inner, Addition(f, f.plain, f.plain, 10).get()));
  CUgraphExec executable = Instantiate(graph);
  EXPECT(After(f, executable, f.plain + 8), 1);
  OK(CU(cuGraphExecChildGraphNodeSetParams)(executable, node, child));
  EXPECT(After(f, executable, f.plain + 8), 11);
  CUgraph embedded = nullptr;
  OK(CU(cuGraphChildGraphNodeGetGraph)(node, &embedded));
  EXPECT(embedded != child && NodesOf(embedded).size() == 1, true);
}

void EventNodesOrderOtherWork(Fixture& f) {
  CUgraph producer = Captured(f, [&] {
    f.Add(f.plain, f.plain, 3, kSlow / 10);
    OK(CU(cuEventRecordWithFlags)(f.event, f.stream, CU_EVENT_RECORD_EXTERNAL));
  });
  CUgraph consumer = Captured(f, [&] {
    OK(CU(cuStreamWaitEvent)(f.stream, f.event, CU_EVENT_WAIT_EXTERNAL));
    f.Add(f.plain + 8, f.plain, 1);
  });
  CUevent recorded = nullptr;
  CUevent awaited = nullptr;
  OK(CU(cuGraphEventRecordNodeGetEvent)(Only(producer, CU_GRAPH_NODE_TYPE_EVENT_RECORD),
                                        &recorded));
  OK(CU(cuGraphEventWaitNodeGetEvent)(Only(consumer, CU_GRAPH_NODE_TYPE_WAIT_EVENT), &awaited));
  EXPECT(recorded == f.event && awaited == f.event, true);
  CUgraphExec second = Instantiate(consumer);
  OK(CU(cuGraphLaunch)(Instantiate(producer), f.other));
  EXPECT(After(f, second, f.plain + 8), 4);
}

// Two kernels that write words 1 and 2, and a third that depends on them in that order.
CUgraph Pair(const Fixture& f, std::uint32_t addend, bool backwards, CUgraphNode* first = nullptr) {
  CUgraph graph = NewGraph();
  Nodes both(2);
  for (const std::size_t i : {backwards ? 1 : 0, backwards ? 0 : 1}) {
    both[i] = AddKernel(graph, {}, {f, f.plain + 8 + 8 * i, f.plain, addend});
  }
  AddKernel(graph, both, {f, f.plain + 24, f.plain, addend});
  if (first != nullptr) *first = both[0];
  return graph;
}

void UpdatesPairNodesByTheirEdges(Fixture& f) {
  CUgraphNode first = nullptr;
  CUgraphExec executable = Instantiate(Pair(f, 1, false, &first));
  EXPECT(After(f, executable, f.plain + 8), 1);
  OK(CU(cuGraphNodeSetEnabled)(executable, first, 0));
  OK(Update(executable, Pair(f, 2, true)));
  EXPECT(After(f, executable, f.plain + 8), 1);
  EXPECT(f.Get(f.plain + 16), 2);
  OK(CU(cuGraphNodeSetEnabled)(executable, first, 1));
  EXPECT(After(f, executable, f.plain + 8), 2);

  CUgraph larger = Pair(f, 3, false);
  AddKernel(larger, {}, {f, f.plain + 32, f.plain, 3});
  CUgraphExecUpdateResultInfo info{};
  EXPECT(CU(cuGraphExecUpdate)(executable, larger, &info), CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
  EXPECT(info.result, CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED);
  EXPECT(After(f, executable, f.plain + 24), 2);
}

void ChangesSpareQueuedLaunches(Fixture& f) {
  f.Put(f.plain + 8, 0);
  CUgraph graph = Captured(f, [&] {
    OK(CU(cuMemsetD32Async)(f.plain + 8, 1, 1, f.stream));
    f.Add(f.plain + 16, f.plain + 8, 10, kSlow / 10);
    OK(CU(cuMemcpyDtoDAsync)(f.plain + 24, f.plain + 16, 8, f.stream));
  });
  CUgraphExec executable = Instantiate(graph);
  OK(CU(cuGraphLaunch)(executable, f.stream));
  const CUDA_MEMSET_NODE_PARAMS set = WordSet(f.plain + 8, 2);
  const CUDA_MEMCPY3D copy = WordCopy(f.plain + 32, f.plain + 16);
  OK(CU(cuGraphExecMemsetNodeSetParams)(executable, Only(graph, CU_GRAPH_NODE_TYPE_MEMSET), &set,
                                        f.context));
  OK(CU(cuGraphExecKernelNodeSetParams)(executable, Only(graph, CU_GRAPH_NODE_TYPE_KERNEL),
                                        Addition(f, f.plain + 16, f.plain + 8, 20).get()));
  OK(CU(cuGraphExecMemcpyNodeSetParams)(executable, Only(graph, CU_GRAPH_NODE_TYPE_MEMCPY), &copy,
                                        f.context));
  EXPECT(After(f, executable, f.plain + 32), 22);
  EXPECT(f.Get(f.plain + 24), 11);
  EXPECT(After(f, Instantiate(graph), f.plain + 16), 11);
}

void LaunchesHoldUserObjects(Fixture& f) {
  static std::atomic<int> destroyed = 0;
  CUgraph graph = Captured(f, [&] { f.Add(f.plain, f.plain, 1, kSlow); });
  CUuserObject object = nullptr;
  OK(CU(cuUserObjectCreate)(&object, &destroyed, Count, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
  OK(CU(cuGraphRetainUserObject)(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
  CUgraphExec executable = Instantiate(graph);
  OK(CU(cuGraphDestroy)(graph));
  OK(CU(cuGraphLaunch)(executable, f.stream));
  OK(CU(cuGraphExecDestroy)(executable));
  if (shuffled == 0) EXPECT(destroyed.load(), 0);
  EXPECT(f.Get(f.plain), 1);
  // A real driver calls it from a thread of its own.
  for (int i = 0; i < 500 && destroyed == 0; ++i) {
    OK(CU(cuCtxSynchronize)());
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  EXPECT(destroyed.load(), 1);
}

void ConditionsBeginAtTheirDefaults(Fixture& f) {
  for (const unsigned initial : {0, 1}) {
    CUgraph graph = NewGraph();
    CUgraphConditionalHandle handle = 0;
    CUgraph body = AddConditional(f, graph, CU_GRAPH_COND_TYPE_IF, initial, handle);
    AddKernel(body, {}, {f, f.plain, f.plain, 1});
    Only(graph, CU_GRAPH_NODE_TYPE_CONDITIONAL);
    CUgraph clone = nullptr;
    EXPECT(CU(cuGraphClone)(&clone, graph) != CUDA_SUCCESS, true);
    EXPECT(After(f, Instantiate(graph), f.plain), initial);
  }
}

void CapturedAllocationsBecomeNodes(Fixture& f) {
  CUgraph graph = Captured(f, [&] {
    CUdeviceptr scratch = 0;
    OK(CU(cuMemAllocAsync)(&scratch, kChunk, f.stream));
    f.Add(scratch, f.plain, 2);
    f.Add(f.plain, scratch, 1);
    OK(CU(cuMemFreeAsync)(scratch, f.stream));
  });
  Only(graph, CU_GRAPH_NODE_TYPE_MEM_ALLOC);
  Only(graph, CU_GRAPH_NODE_TYPE_MEM_FREE);
  CUgraphExec executable = Instantiate(graph);
  EXPECT(After(f, executable, f.plain), 3);
  EXPECT(After(f, executable, f.plain), 6);
  OK(CU(cuGraphExecDestroy)(executable));
  OK(CU(cuGraphDestroy)(graph));
}

}  // namespace

int CheckGraphs() {
  simgpu::RegisterTwin(simgpu::Describe<ClusterWidth>("cluster_width"));
  int failures = 0;
  CHECK(CapturesForkAndJoin);
  CHECK(NodesCanBeIssuedByHand);
  CHECK(CopiesHaveThreeDimensions);
  CHECK(ProgrammaticLaunchesMakeEdges);
  CHECK(KernelsKeepTheirAttributes);
  CHECK(KernelNodesNeedNothingMappedUntilTheyRun);
  CHECK(LaunchesOfOneExecutableTakeTurns);
  CHECK(ChildGraphsAreCloned);
  CHECK(EventNodesOrderOtherWork);
  CHECK(UpdatesPairNodesByTheirEdges);
  CHECK(ChangesSpareQueuedLaunches);
  CHECK(LaunchesHoldUserObjects);
  CHECK(ConditionsBeginAtTheirDefaults);
  CHECK(CapturedAllocationsBecomeNodes);
  return failures;
}

}  // namespace conformance
