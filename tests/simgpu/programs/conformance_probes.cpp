// What a driver does with graphs where CUDA promises nothing. Each finding is a line that begins
// "seen", and a bare number is a CUresult.
#include <functional>

#include "tests/simgpu/programs/conformance_graphs.h"

namespace conformance {
namespace {

// Decrements *count, and sets the condition to what is left.
constexpr const char* kLoopPtx = R"(
.version 8.3
.target sm_60
.address_size 64
.extern .func cudaGraphSetConditional(.param .b64 handle, .param .b32 value);
.visible .entry count_down(.param .u64 count, .param .u64 condition) {
  .reg .u32 %narrow;
  .reg .u64 %count, %condition, %left;
  ld.param.u64 %count, [count];
  ld.param.u64 %condition, [condition];
  ld.volatile.u64 %left, [%count];
  sub.u64 %left, %left, 1;
  st.volatile.u64 [%count], %left;
  cvt.u32.u64 %narrow, %left;
  {
    .param .b64 first;
    .param .b32 second;
    st.param.b64 [first], %condition;
    st.param.b32 [second], %narrow;
    call.uni cudaGraphSetConditional, (first, second);
  }
  ret;
}
)";

void CountDown(simgpu::Gpu& gpu, Word* count, Word condition) {
  gpu.SetConditional(condition, static_cast<unsigned>(--gpu.Write(count, 1).front()));
}

void Seen(const std::string& what, const std::string& finding) {
  std::printf("seen %s: %s\n", what.c_str(), finding.c_str());
}
void Seen(const std::string& what, Word finding) { Seen(what, std::to_string(finding)); }

void Probe(const std::function<void(Fixture&)>& probe) {
  try {
    Fixture fixture;
    probe(fixture);
  } catch (const Mismatch& mismatch) {
    Seen("a probe stopped", mismatch.text);
  }
}

void KernelAttributes(Fixture& f) {
  CUgraphNode node = NodesOf(Captured(f, [&] { f.Add(f.plain, f.plain, 1); })).front();
  for (int id = 1; id <= 16; ++id) {
    CUlaunchAttribute attribute{};
    std::memcpy(&attribute.id, &id, sizeof id);
    const CUresult got = CU(cuGraphKernelNodeGetAttribute)(node, attribute.id, &attribute.value);
    std::string finding = "get " + std::to_string(got);
    if (got == CUDA_SUCCESS) {
      std::array<unsigned, 3> words{};
      std::memcpy(words.data(), &attribute.value, sizeof words);
      finding += ", value";
      for (const unsigned word : words) finding += " " + std::to_string(word);
      CUgraphNode fresh = AddKernel(NewGraph(), {}, {f, f.plain, f.plain, 1});
      const CUresult set = CU(cuGraphKernelNodeSetAttribute)(fresh, attribute.id, &attribute.value);
      finding += ", set " + std::to_string(set);
    }
    Seen("attribute " + std::to_string(id) + " of a plain kernel", finding);
  }
}

void KernelParameters(Fixture& f) {
  const auto describe = [&](const char* what, CUfunction handle, void** parameters, void** extra) {
    CUgraph graph = Captured(f, [&] {
      OK(CU(cuLaunchKernel)(handle, 1, 1, 1, 1, 1, 1, 0, f.stream, parameters, extra));
    });
    CUDA_KERNEL_NODE_PARAMS got{};
    OK(CU(cuGraphKernelNodeGetParams)(NodesOf(graph).front(), &got));
    std::string filled;
    const auto note = [&](const char* name, const void* field) {
      if (field != nullptr) filled += std::string(name) + (field == handle ? "(given) " : " ");
    };
    note("func", got.func);
    note("kern", got.kern);
    note("ctx", got.ctx);
    note("kernelParams", static_cast<void*>(got.kernelParams));
    note("extra", static_cast<void*>(got.extra));
    Seen(std::string("fields filled for ") + what, filled);
    OK(CU(cuGraphDestroy)(graph));
  };
  Addition addition(f, f.plain, f.plain, 1);
  describe("a CUfunction", f.function, addition.arguments.data(), nullptr);
  std::array<Word, 4> buffer{f.plain, f.plain, 3, 0};
  std::size_t size = sizeof buffer;
  std::array<void*, 5> extra{CU_LAUNCH_PARAM_BUFFER_POINTER, buffer.data(),
                             CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
  describe("a buffer of arguments", f.function, nullptr, extra.data());
  CUlibrary library = nullptr;
  CUkernel kernel = nullptr;
  OK(CU(cuLibraryLoadData)(&library, kPtx, nullptr, nullptr, 0, nullptr, nullptr, 0));
  OK(CU(cuLibraryGetKernel)(&kernel, library, "add_later"));
  describe("a CUkernel", reinterpret_cast<CUfunction>(kernel), addition.arguments.data(), nullptr);
  OK(CU(cuLibraryUnload)(library));
}

void PageableCopies(Fixture& f) {
  static Word source = 1;
  CUgraph graph =
      Captured(f, [&] { OK(CU(cuMemcpyHtoDAsync)(f.plain, &source, sizeof source, f.stream)); });
  CUDA_MEMCPY3D copy{};
  OK(CU(cuGraphMemcpyNodeGetParams)(NodesOf(graph).front(), &copy));
  Seen("a captured upload", "types " + std::to_string(copy.srcMemoryType) + " to " +
                                std::to_string(copy.dstMemoryType) + ", pitch " +
                                std::to_string(copy.dstPitch));
  source = 2;
  CUgraphExec executable = Instantiate(graph);
  source = 3;
  f.Add(f.plain + 8, f.plain, 0, kSlow);
  OK(CU(cuGraphLaunch)(executable, f.stream));
  source = 4;
  constexpr std::array kMoments{"never", "when captured", "when instantiated", "when launched",
                                "when it runs"};
  Seen("a copy node reads pageable memory", kMoments[f.Get(f.plain) % kMoments.size()]);
}

void NestedNodes(Fixture& f) {
  CUgraph child = NewGraph();
  AddKernel(child, {}, {f, f.plain, f.plain, 1});
  CUgraph graph = NewGraph();
  CUgraphNode node = nullptr;
  OK(CU(cuGraphAddChildGraphNode)(&node, graph, nullptr, 0, child));
  OK(CU(cuGraphChildGraphNodeGetGraph)(node, &child));
  CUgraphExec executable = Instantiate(graph);
  Seen("setting a nested node to add 2",
       CU(cuGraphExecKernelNodeSetParams)(executable, NodesOf(child).front(),
                                          Addition(f, f.plain, f.plain, 2).get()));
  Seen("what it then adds", After(f, executable, f.plain));
}

void NodesAfterAnUpdate(Fixture& f) {
  CUgraphExec executable = Instantiate(Captured(f, [&] { f.Add(f.plain, f.plain, 1); }));
  CUgraph other = Captured(f, [&] { f.Add(f.plain, f.plain, 2); });
  OK(Update(executable, other));
  Seen("naming a node of the update's graph",
       CU(cuGraphNodeSetEnabled)(executable, NodesOf(other).front(), 0));
}

void Launches(Fixture& f) {
  CUgraph graph = Captured(f, [&] { f.Add(f.plain, f.plain, 1); });
  CUgraphExec executable = Instantiate(graph);
  OK(CU(cuStreamBeginCapture)(f.stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  Seen("launching into a capture", CU(cuGraphLaunch)(executable, f.stream));
  CUgraph outer = nullptr;
  Seen("ending that capture", CU(cuStreamEndCapture)(f.stream, &outer));
  executable = Instantiate(graph, CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH);
  OK(CU(cuGraphUpload)(executable, f.stream));
  Seen("what a device graph that adds 1 adds from the host", After(f, executable, f.plain));
}

void Loop(Fixture& f) {
  CUmodule module = nullptr;
  CUgraphConditionalHandle handle = 0;
  OK(CU(cuModuleLoadData)(&module, kLoopPtx));
  CUgraph graph = NewGraph();
  CUgraph body = AddConditional(f, graph, CU_GRAPH_COND_TYPE_WHILE, 1, handle);
  Addition count_down(f, f.plain + 8, handle, 0);  // Only its first two arguments are read.
  OK(CU(cuModuleGetFunction)(&count_down.parameters.func, module, "count_down"));
  AddKernel(body, {AddKernel(body, {}, {f, f.plain, f.plain, 1})}, count_down);
  f.Put(f.plain + 8, 3);
  Seen("turns of a loop that counts down from 3", After(f, Instantiate(graph), f.plain));
}

// A graph of one copy or memset node, which writes 5 to the start of the fixture's range. The
// memory that is there at first stays visible in the range's last chunk.
class Writer {
 public:
  Writer(Fixture& f, bool copies) : f_(f), copies_(copies) {
    const auto memory = Create();
    Map(f.range, {memory});
    Map(Alias(), {memory});
    f.Put(f.plain, 5);
    OK(Add(graph, &node));
    executable = Instantiate(graph);
    EXPECT(Writes(executable) == "the new memory", true);
  }

  CUresult Add(CUgraph to, CUgraphNode* added) const {
    return copies_ ? CU(cuGraphAddMemcpyNode)(added, to, nullptr, 0, &copy_, f_.context)
                   : CU(cuGraphAddMemsetNode)(added, to, nullptr, 0, &set_, f_.context);
  }
  CUresult Issue() const {
    return copies_ ? CU(cuMemcpyDtoDAsync)(f_.range, f_.plain, 8, f_.stream)
                   : CU(cuMemsetD32Async)(f_.range, 5, 1, f_.stream);
  }
  CUresult Read() const {
    CUDA_MEMCPY3D copy{};
    CUDA_MEMSET_NODE_PARAMS set{};
    return copies_ ? CU(cuGraphMemcpyNodeGetParams)(node, &copy)
                   : CU(cuGraphMemsetNodeGetParams)(node, &set);
  }
  CUresult Set() const {
    return copies_ ? CU(cuGraphExecMemcpyNodeSetParams)(executable, node, &copy_, f_.context)
                   : CU(cuGraphExecMemsetNodeSetParams)(executable, node, &set_, f_.context);
  }
  std::string Writes(CUgraphExec which) const {
    for (const CUdeviceptr address : {f_.range, Alias()}) f_.Put(address, 0);
    CUresult result = CU(cuGraphLaunch)(which, f_.stream);
    if (result == CUDA_SUCCESS) result = CU(cuStreamSynchronize)(f_.stream);
    if (result != CUDA_SUCCESS) return "error " + std::to_string(result);
    if (f_.Get(f_.range) == 5) return "the new memory";
    return f_.Get(Alias()) == 5 ? "the old memory" : "neither";
  }

  void Unmap() {
    OK(CU(cuMemUnmap)(f_.range, kChunk));
    state_ = "unmapped";
  }
  void Remap(CUmemLocationType type = CU_MEM_LOCATION_TYPE_DEVICE) {
    Unmap();
    Map(f_.range, {Create(type)});
    state_ = type == CU_MEM_LOCATION_TYPE_DEVICE ? "remapped" : "remapped to the host";
  }
  template <typename Finding>
  void Tell(const char* what, const Finding& finding) const {
    Seen(std::string(copies_ ? "copy" : "memset") + " node, " + state_ + ", " + what, finding);
  }

  CUgraph graph = NewGraph();
  CUgraphNode node = nullptr;
  CUgraphExec executable = nullptr;

 private:
  CUdeviceptr Alias() const { return f_.range + 3 * kChunk; }

  Fixture& f_;
  bool copies_;
  const char* state_ = "mapped";
  CUDA_MEMCPY3D copy_ = WordCopy(f_.range, f_.plain);
  CUDA_MEMSET_NODE_PARAMS set_ = WordSet(f_.range, 5);
};

void ProbeWriters(const std::function<void(Fixture&, Writer&)>& probe) {
  for (const bool copies : {true, false}) {
    Probe([&](Fixture& f) {
      Writer writer(f, copies);
      probe(f, writer);
    });
  }
}

// None of these runs anything.
void Handle(Writer& writer) {
  CUgraph other = NewGraph();
  CUgraphNode node = nullptr;
  CUgraphExec executable = nullptr;
  writer.Tell("read", writer.Read());
  const CUresult added = writer.Add(other, &node);
  writer.Tell("add", added);
  if (added == CUDA_SUCCESS) writer.Tell("update", Update(writer.executable, other));
  writer.Tell("set in the executable", writer.Set());
  writer.Tell("clone", CU(cuGraphClone)(&other, writer.graph));
  writer.Tell("instantiate", CU(cuGraphInstantiateWithFlags)(&executable, writer.graph, 0));
  writer.Tell("update from its own graph", Update(writer.executable, writer.graph));
  writer.Tell("destroy the executable", CU(cuGraphExecDestroy)(writer.executable));
  writer.Tell("destroy the graph", CU(cuGraphDestroy)(writer.graph));
}

}  // namespace

void ObserveGraphs() {
  for (const auto probe : {KernelAttributes, KernelParameters, PageableCopies, NestedNodes,
                           NodesAfterAnUpdate, Launches}) {
    Probe(probe);
  }
}

// From the least likely to end the process to the most.
void ObserveGraphsAtRisk() {
  simgpu::RegisterTwin(simgpu::Describe<CountDown>("count_down"));
  Probe(Loop);
  for (const auto type : {CU_MEM_LOCATION_TYPE_DEVICE, CU_MEM_LOCATION_TYPE_HOST_NUMA}) {
    ProbeWriters([type](Fixture& /*f*/, Writer& writer) {
      writer.Remap(type);
      writer.Tell("the old executable writes", writer.Writes(writer.executable));
    });
    ProbeWriters([type](Fixture& /*f*/, Writer& writer) {
      writer.Remap(type);
      writer.Tell("a new executable writes", writer.Writes(Instantiate(writer.graph)));
      Handle(writer);
    });
  }
  ProbeWriters([](Fixture& f, Writer& writer) {
    writer.Unmap();
    CUgraph graph = nullptr;
    OK(CU(cuStreamBeginCapture)(f.stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    writer.Tell("capture", writer.Issue());
    writer.Tell("end that capture", CU(cuStreamEndCapture)(f.stream, &graph));
    Handle(writer);
  });
}

}  // namespace conformance
