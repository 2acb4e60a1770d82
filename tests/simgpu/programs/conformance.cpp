// Checks the driver behaviour that the pinned engine relies on, on simgpu or on a real driver. It
// uses no managed memory, and under 64 MiB of any other kind. `--fault 1` adds a last check that
// reads an unmapped address, which a real driver logs as a GPU fault. `--risky 1` adds probes of
// graphs whose memory has been unmapped or remapped, which may fault or crash.
#include "tests/simgpu/programs/conformance.h"

#include <thread>

#include "tests/simgpu/flags.h"

using namespace conformance;

namespace {

void AddLater(simgpu::Gpu& gpu, Word* to, const Word* from, std::uint32_t addend, Word delay) {
  const Word value = gpu.Read(from, 1).front() + addend;
  gpu.Write(to, 1).front() = value;
  gpu.SetDuration(static_cast<std::int64_t>(delay) + 1000);
}

void OneHandleAtTwoAddresses(Fixture& f) {
  const auto handle = Create();
  Map(f.range, {handle, handle});
  f.Add(f.range + 8, f.plain, 7);
  EXPECT(f.Get(f.range + kChunk + 8), 7);
  OK(CU(cuMemUnmap)(f.range, 2 * kChunk));
  Map(f.range + 3 * kChunk, {handle});
  OK(CU(cuMemRelease)(handle));
  EXPECT(f.Get(f.range + 3 * kChunk + 8), 7);
}

void HostBackingReplacesDeviceBacking(Fixture& f) {
  const auto host = Create(CU_MEM_LOCATION_TYPE_HOST_NUMA);
  Map(f.range, {Create(), host});
  f.Put(f.range, 40);
  OK(CU(cuMemcpyAsync)(f.range + kChunk, f.range, kChunk, f.stream));
  OK(CU(cuStreamSynchronize)(f.stream));
  OK(CU(cuMemUnmap)(f.range, 2 * kChunk));
  Map(f.range, {host});
  f.Add(f.range, f.range, 2);
  EXPECT(f.Get(f.range), 42);
  unsigned type = 0;
  OK(CU(cuPointerGetAttribute)(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, f.range));
  EXPECT(type, CU_MEMORYTYPE_HOST);
}

void RegisteringDoesNotWait(Fixture& f) {
  alignas(4096) static std::array<Word, 512> pages{};
  f.Add(f.plain, f.plain, 42, kSlow);
  OK(CU(cuMemHostRegister)(pages.data(), sizeof pages, 0));
  RUNNING(CU(cuStreamQuery)(f.stream));
  OK(CU(cuMemcpyAsync)(reinterpret_cast<CUdeviceptr>(pages.data()), f.plain, 8, f.stream));
  OK(CU(cuStreamSynchronize)(f.stream));
  OK(CU(cuMemHostUnregister)(pages.data()));
  EXPECT(pages.front(), 42);
}

void CopiesSpanMappings(Fixture& f) {
  Map(f.range, {Create(), Create()});
  OK(CU(cuMemsetD8Async)(f.range, 1, 2 * kChunk, f.stream));
  f.Put(f.range + kChunk, 9);
  OK(CU(cuMemcpyDtoDAsync)(f.plain, f.range + kChunk / 2, kChunk, f.stream));
  EXPECT(f.Get(f.plain), 0x0101010101010101);
  EXPECT(f.Get(f.plain + kChunk / 2), 9);
}

void RemappingDoesNotWait(Fixture& f) {
  const auto handle = Create();
  Map(f.range, {handle});
  f.Add(f.plain, f.plain, 1, kSlow);
  OK(CU(cuMemUnmap)(f.range, kChunk));
  Map(f.range + kChunk, {handle});
  RUNNING(CU(cuStreamQuery)(f.stream));
  EXPECT(f.Get(f.plain), 1);
}

void UnmappedRangesAreUnknown(Fixture& f) {
  unsigned type = 1;
  CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  void* value = &type;
  EXPECT(CU(cuPointerGetAttribute)(value, attribute, f.range), CUDA_ERROR_INVALID_VALUE);
  OK(CU(cuPointerGetAttributes)(1, &attribute, &value, f.range));
  EXPECT(type, 0);
}

void MappingsCannotBeExported(Fixture& f) {
  Map(f.range, {Create()});
  CUipcMemHandle handle{};
  EXPECT(CU(cuIpcGetMemHandle)(&handle, f.range), CUDA_ERROR_INVALID_VALUE);
}

void FreeWaitsAndChecksItsArgument(Fixture& f) {
  CUdeviceptr address = 0;
  EXPECT(CU(cuMemAlloc)(&address, 0), CUDA_ERROR_INVALID_VALUE);
  OK(CU(cuMemAlloc)(&address, kChunk));
  OK(CU(cuMemFree)(0));
  EXPECT(CU(cuMemFree)(address + 512), CUDA_ERROR_INVALID_VALUE);
  f.Add(f.plain, f.plain, 1, kSlow);
  OK(CU(cuMemFree)(address));
  OK(CU(cuStreamQuery)(f.stream));
  EXPECT(CU(cuMemFree)(address), CUDA_ERROR_INVALID_VALUE);
}

void EventsOrderStreams(Fixture& f) {
  void* host = nullptr;
  OK(CU(cuMemHostAlloc)(&host, sizeof(Word), CU_MEMHOSTALLOC_DEVICEMAP));
  CUdeviceptr mapped = 0;
  OK(CU(cuMemHostGetDevicePointer)(&mapped, host, 0));
  OK(CU(cuEventQuery)(f.event));
  f.Add(f.plain, f.plain, 5, kSlow);
  OK(CU(cuEventRecord)(f.event, f.stream));
  RUNNING(CU(cuEventQuery)(f.event));
  OK(CU(cuStreamWaitEvent)(f.other, f.event, 0));
  std::swap(f.stream, f.other);
  f.Add(mapped, f.plain, 1);
  while (CU(cuStreamQuery)(f.stream) == CUDA_ERROR_NOT_READY) std::this_thread::yield();
  EXPECT(*static_cast<Word*>(host), 6);
}

void ParametersAreDescribedByHandleKind(Fixture& f) {
  CUlibrary library = nullptr;
  CUkernel kernel = nullptr;
  OK(CU(cuLibraryLoadData)(&library, kPtx, nullptr, nullptr, 0, nullptr, nullptr, 0));
  OK(CU(cuLibraryGetKernel)(&kernel, library, "add_later"));
  const auto in_place = reinterpret_cast<CUfunction>(kernel);
  std::size_t offset = 0;
  std::size_t size = 0;
  OK(CU(cuFuncGetParamInfo)(f.function, 2, &offset, &size));
  EXPECT(offset * 100 + size, 1604);
  OK(CU(cuKernelGetParamInfo)(kernel, 3, &offset, &size));
  EXPECT(offset * 100 + size, 2408);
  EXPECT(CU(cuFuncGetParamInfo)(f.function, 4, &offset, &size), CUDA_ERROR_INVALID_VALUE);
  EXPECT(CU(cuKernelGetParamInfo)(kernel, 4, &offset, &size), CUDA_ERROR_INVALID_VALUE);
  EXPECT(CU(cuFuncGetParamInfo)(in_place, 0, &offset, &size), CUDA_ERROR_INVALID_HANDLE);

  std::array<Word, 4> buffer{f.plain, f.plain, 3, 0};
  size = sizeof buffer;
  std::array<void*, 5> extra{CU_LAUNCH_PARAM_BUFFER_POINTER, buffer.data(),
                             CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
  OK(CU(cuLaunchKernel)(in_place, 1, 1, 1, 1, 1, 1, 0, f.stream, nullptr, extra.data()));
  EXPECT(f.Get(f.plain), 3);
  OK(CU(cuLibraryUnload)(library));
}

// What another thread's allocation returns while this one captures.
CUresult AllocateElsewhere(const Fixture& f, CUstreamCaptureMode mode) {
  CUresult result = CUDA_SUCCESS;
  std::thread([&] {
    CUdeviceptr address = 0;
    CU(cuCtxSetCurrent)(f.context);
    CU(cuThreadExchangeStreamCaptureMode)(&mode);
    result = CU(cuMemAlloc)(&address, kChunk);
  }).join();
  return result;
}

void RelaxedThreadsLeaveCapturesAlone(Fixture& f) {
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  OK(CU(cuStreamBeginCapture)(f.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  f.Add(f.plain, f.plain, 2);
  OK(AllocateElsewhere(f, CU_STREAM_CAPTURE_MODE_RELAXED));
  Map(f.range, {Create()});
  OK(CU(cuStreamEndCapture)(f.stream, &graph));
  EXPECT(f.Get(f.plain), 0);
  OK(CU(cuGraphInstantiateWithFlags)(&executable, graph, 0));
  for (int i = 0; i < 2; ++i) OK(CU(cuGraphLaunch)(executable, f.stream));
  EXPECT(f.Get(f.plain), 4);
}

template <typename Call>
void ExpectToBreakCapture(const Fixture& f, CUstreamCaptureMode mode, Call call) {
  CUgraph graph = nullptr;
  OK(CU(cuStreamBeginCapture)(f.stream, mode));
  const CUresult result = call();
  EXPECT(CU(cuStreamEndCapture)(f.stream, &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  EXPECT(result, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

void UnsafeCallsBreakCaptures(Fixture& f) {
  ExpectToBreakCapture(f, CU_STREAM_CAPTURE_MODE_GLOBAL,
                       [&] { return AllocateElsewhere(f, CU_STREAM_CAPTURE_MODE_GLOBAL); });
  ExpectToBreakCapture(f, CU_STREAM_CAPTURE_MODE_RELAXED, [] { return CU(cuCtxSynchronize)(); });
}

void ContextEventsCoverEveryStream(Fixture& f) {
  const auto record =
      reinterpret_cast<CUresult (*)(CUcontext, CUevent)>(simgpu::DriverSymbol("cuCtxRecordEvent"));
  if (record == nullptr) return;  // Before CUDA 12.5.
  f.Add(f.plain, f.plain, 8, kSlow);
  OK(record(f.context, f.event));
  RUNNING(CU(cuEventQuery)(f.event));
  std::swap(f.stream, f.other);
  OK(CU(cuStreamWaitEvent)(f.stream, f.event, 0));
  EXPECT(f.Get(f.plain), 8);
  ExpectToBreakCapture(f, CU_STREAM_CAPTURE_MODE_RELAXED,
                       [&] { return record(f.context, f.event); });
}

void LookupsHonourVersionAndStreamFlag(Fixture& /*f*/) {
  const auto find = [](const char* name, int version, cuuint64_t flags) {
    void* address = nullptr;
    OK(CU(cuGetProcAddress)(name, &address, version, flags, nullptr));
    return address;
  };
  EXPECT(find("cuNoSuchFunction", 12000, 0) == nullptr, true);
  EXPECT(find("cuMemAlloc", 12000, 0) == simgpu::DriverSymbol("cuMemAlloc_v2"), true);
  EXPECT(find("cuLaunchKernel", 12000, 2) == simgpu::DriverSymbol("cuLaunchKernel_ptsz"), true);
  EXPECT(find("cuGetProcAddress", 11030, 0) != find("cuGetProcAddress", 12000, 0), true);
}

void UnmappedAccessIsSticky(Fixture& f) {
  Map(f.range, {Create()});
  OK(CU(cuMemUnmap)(f.range, kChunk));
  f.Add(f.plain, f.range, 0);
  EXPECT(CU(cuStreamSynchronize)(f.stream), CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT(CU(cuMemAlloc)(&f.plain, kChunk), CUDA_ERROR_ILLEGAL_ADDRESS);
}

}  // namespace

int main(int argc, char** argv) {
  std::uint64_t fault = 0;
  std::uint64_t risky = 0;
  simgpu::ParseFlags({argv + 1, argv + argc},
                     {{"--fault", &fault, 0}, {"--risky", &risky, 0}, {"--shuffled", &shuffled, 0}},
                     "[--fault 1] [--risky 1] [--shuffled 1]");
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // A crash must lose no line.
  simgpu::RegisterTwin(simgpu::Describe<AddLater>("add_later"));
  if (CU(cuInit)(0) != CUDA_SUCCESS) simgpu::Fail("cuInit", "no usable device");
  int failures = 0;
  CHECK(OneHandleAtTwoAddresses);
  CHECK(HostBackingReplacesDeviceBacking);
  CHECK(RegisteringDoesNotWait);
  CHECK(CopiesSpanMappings);
  CHECK(RemappingDoesNotWait);
  CHECK(UnmappedRangesAreUnknown);
  CHECK(MappingsCannotBeExported);
  CHECK(FreeWaitsAndChecksItsArgument);
  CHECK(EventsOrderStreams);
  CHECK(ParametersAreDescribedByHandleKind);
  CHECK(RelaxedThreadsLeaveCapturesAlone);
  CHECK(UnsafeCallsBreakCaptures);
  CHECK(ContextEventsCoverEveryStream);
  CHECK(LookupsHonourVersionAndStreamFlag);
  failures += CheckGraphs();
  ObserveGraphs();
  if (risky != 0) ObserveGraphsAtRisk();
  if (fault != 0) CHECK(UnmappedAccessIsSticky);
  std::printf("%d failed\n", failures);
  return failures == 0 ? 0 : 1;
}
