// Launches, copies, captures and escapes: the calls that use memory.
#include <cstring>

#include "base/counters.h"
#include "base/streaming_advice.h"
#include "shim/engines/pinned/pinned_engine.h"
#include "shim/runtime/guard.h"
#include "shim/runtime/submission.h"
#include "tracer/cupti/gpu_tracer.h"

namespace forefetch::runtime {
namespace {

// Host data is searched for pointers in full up to this size. More is searched only if its
// beginning looks like a table.
constexpr Bytes kAlwaysSearched = KiB(256);
constexpr Bytes kSearchedBeginning = KiB(4);

void CountLaunch() { ProcessCounters().launches.fetch_add(1, std::memory_order_relaxed); }

Process* PinnedProcess() {
  Process* process = Process::Get();
  return process != nullptr && process->engine() == EngineKind::kPinned ? process : nullptr;
}

// Said at once, since the program may abort on this error.
CUresult Explained(CUresult result) {
  if (result == CUDA_ERROR_ILLEGAL_ADDRESS && PinnedProcess() != nullptr &&
      ProcessCounters().plans > 0) {
    pinned::ExplainIllegalAddress();
  }
  return result;
}

CUresult ThroughGate(DriverCall call) {
  Gate().Enter();
  const CUresult result = call();
  Gate().Leave();
  return result;
}

CUresult Submit(tracer::LaunchKind kind, CUstream stream, DriverCall call,
                absl::FunctionRef<void(Submission&)> describe) {
  Process* process = Process::Get();
  if (process == nullptr) return call();
  return Guarded([&] {
    Submission submission(*process, kind, stream);
    describe(submission);
    CUresult result = submission.Begin();
    if (result == CUDA_SUCCESS) {
      result = ThroughGate([&] {
        const tracer::LaunchScope scope(submission.index());
        return call();
      });
      submission.End();
    } else {
      result = StickyErrorOr(result);
    }
    return Explained(result);
  });
}

// While everything fits and nothing is recorded: one branch around the driver's call.
[[gnu::always_inline]] inline CUresult Pass(tracer::LaunchKind kind, CUstream stream,
                                            DriverCall call, auto describe) {
  if (!Gate().TryEnter()) return Submit(kind, stream, call, describe);
  const CUresult result = call();
  Gate().Leave();
  return result;
}

// A kernel's first launch loads its code, and may grow the stacks.
[[gnu::always_inline]] inline CUresult PassWithRoom(auto attempt) {
  CountLaunch();
  const CUresult result = attempt();
  if (result != CUDA_ERROR_OUT_OF_MEMORY) [[likely]]
    return result;
  return WithRoom(attempt);
}

// The driver accepts any kind of address as a source, whatever the call's name says.
bool IsReadableHostMemory(Process& process, const Transfer& transfer) {
  const CUdeviceptr address = transfer.source;
  if (address == 0 || process.allocations().Find(address)) return false;
  CUmemorytype type{};
  const CUresult result =
      Cuda().PointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address);
  // It does not know pageable memory.
  if (result != CUDA_SUCCESS) return result == CUDA_ERROR_INVALID_VALUE || transfer.source_is_host;
  if (type != CU_MEMORYTYPE_HOST) return false;
  // Host memory from cuMemCreate may be mapped for the GPU alone.
  CUmemGenericAllocationHandle handle{};
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const CUresult mapped =
      Cuda().MemRetainAllocationHandle(&handle, reinterpret_cast<void*>(address));
  if (mapped == CUDA_SUCCESS) Cuda().MemRelease(handle);
  return mapped != CUDA_SUCCESS;
}

// An address that is copied to the device can be followed there at any time.
CUresult EscapeUploadedPointers(Process& process, const Transfer& transfer, CUstream stream) {
  if (transfer.size < sizeof(CUdeviceptr) || !IsReadableHostMemory(process, transfer))
    return CUDA_SUCCESS;
  const auto* bytes =
      reinterpret_cast<const char*>(transfer.source);  // NOLINT(performance-no-int-to-ptr)
  Bytes end = transfer.size <= kAlwaysSearched ? transfer.size : kSearchedBeginning;
  tracer::AllocationId previous = tracer::kNoAllocation;
  // Words are aligned where they land.
  for (Bytes at = -transfer.destination % sizeof(CUdeviceptr); at + sizeof(CUdeviceptr) <= end;
       at += sizeof(CUdeviceptr)) {
    CUdeviceptr word = 0;
    std::memcpy(&word, bytes + at, sizeof word);
    if (!process.allocations().MayHold(word)) continue;
    const std::optional<AllocationTable::Entry> entry = process.allocations().Find(word);
    if (!entry || std::exchange(previous, entry->allocation.id) == entry->allocation.id) continue;
    end = transfer.size;
    if (const CUresult result = EscapeAllocation(*entry, ContextOf(stream)); result != CUDA_SUCCESS)
      return result;
  }
  return CUDA_SUCCESS;
}

}  // namespace

CUresult LaunchKernel(const Launch& launch, DriverCall call) noexcept {
  return PassWithRoom([&] {
    return Pass(tracer::LaunchKind::kKernel, launch.stream, call, [&](Submission& submission) {
      if (Gate().Has(LaunchGate::kFirstLaunch)) Process::Get()->NoteKernelSeen();
      submission.AddArguments(launch);
    });
  });
}

CUresult LaunchGraph(CUstream stream, DriverCall call) noexcept {
  return PassWithRoom(
      [&] { return Pass(tracer::LaunchKind::kGraph, stream, call, [](Submission&) {}); });
}

CUresult Copy(std::span<const Transfer> transfers, CUstream stream, DriverCall call) noexcept {
  CountLaunch();
  if (Process* process = PinnedProcess()) {
    for (const Transfer& transfer : transfers) {
      const CUresult result =
          Guarded([&] { return EscapeUploadedPointers(*process, transfer, stream); });
      if (result != CUDA_SUCCESS) return result;
    }
  }
  const bool is_memset = transfers.size() == 1 && transfers.front().source == 0;
  return Pass(is_memset ? tracer::LaunchKind::kMemset : tracer::LaunchKind::kCopy, stream, call,
              [&](Submission& submission) {
                for (const Transfer& transfer : transfers) {
                  submission.AddRange(transfer.destination, transfer.size);
                  submission.AddRange(transfer.source, transfer.size);
                }
              });
}

CUresult Synchronize(DriverCall call) noexcept { return Explained(call()); }

CUresult BeginCapture(CUstream stream, DriverCall call) noexcept {
  Process* process = Process::Get();
  if (process == nullptr) return call();
  return Guarded([&] {
    const auto on_change = [&](bool any) { process->SetCapturing(any); };
    process->captures().Add(stream, on_change);
    const CUresult result = ThroughGate(call);
    if (result != CUDA_SUCCESS) process->captures().Remove(stream, on_change);
    if (result == CUDA_SUCCESS && ProcessCounters().host_bytes > 0) NoteGraphsDoNotStream();
    return result;
  });
}

CUresult EndCapture(CUstream stream, DriverCall call) noexcept {
  const CUresult result = call();
  Process* process = Process::Get();
  if (process == nullptr || IsCapturing(stream).value_or(false)) return result;
  Attempt([&] {
    process->captures().Remove(stream, [&](bool any) { process->SetCapturing(any); });
    for (Device* device : process->Devices()) {
      const ScopedContext context(device->setup().context);
      device->FreeDeferred();
    }
  });
  return result;
}

CUresult Escape(std::span<const CUdeviceptr> addresses, DriverCall call) noexcept {
  Process* process = PinnedProcess();
  if (process == nullptr) return call();
  return Guarded([&] {
    Submission submission(*process, tracer::LaunchKind::kGraph, CU_STREAM_LEGACY);
    for (const CUdeviceptr address : addresses) submission.AddRange(address, 0);
    const CUresult result = submission.EscapeAll();
    return result == CUDA_SUCCESS ? ThroughGate(call) : result;
  });
}

CUresult EscapeArguments(const Launch& kernel_node, DriverCall call) noexcept {
  Process* process = PinnedProcess();
  if (process == nullptr) return call();
  return Guarded([&] {
    Submission submission(*process, tracer::LaunchKind::kGraph, kernel_node.stream);
    submission.AddArguments(kernel_node);
    const CUresult result = submission.EscapeAll();
    return result == CUDA_SUCCESS ? ThroughGate(call) : result;
  });
}

}  // namespace forefetch::runtime
