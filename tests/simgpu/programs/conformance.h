// What the conformance program's checks share.
#pragma once

#include <string>
#include <vector>

#include "tests/simgpu/client.h"

namespace conformance {

using Word = std::uint64_t;
inline constexpr std::size_t kChunk = 2 << 20;
inline constexpr Word kSlow = 300'000'000;  // Nanoseconds.

// After `delay` nanoseconds, *to = *from + addend.
inline constexpr const char* kPtx = R"(
.version 7.0
.target sm_60
.address_size 64
.visible .entry add_later(.param .u64 to, .param .u64 from, .param .u32 addend, .param .u64 delay) {
  .reg .pred %early;
  .reg .u32 %addend;
  .reg .u64 %to, %from, %deadline, %now, %value, %wide;
  ld.param.u64 %to, [to];
  ld.param.u64 %from, [from];
  ld.param.u32 %addend, [addend];
  ld.param.u64 %deadline, [delay];
  mov.u64 %now, %globaltimer;
  add.u64 %deadline, %deadline, %now;
spin:
  mov.u64 %now, %globaltimer;
  setp.lt.u64 %early, %now, %deadline;
  @%early bra spin;
  ld.volatile.u64 %value, [%from];
  cvt.u64.u32 %wide, %addend;
  add.u64 %value, %value, %wide;
  st.volatile.u64 [%to], %value;
  ret;
}
)";

struct Mismatch {
  std::string text;
};

inline void Expect(Word actual, Word expected, const char* what, int line) {
  if (actual == expected) return;
  throw Mismatch{"line " + std::to_string(line) + ": " + what + " is " + std::to_string(actual) +
                 ", not " + std::to_string(expected)};
}
#define EXPECT(actual, expected) Expect((actual), (expected), #actual, __LINE__)
#define OK(call) Expect((call), CUDA_SUCCESS, #call, __LINE__)

// A driver that shuffles its work may have finished any of it.
inline std::uint64_t shuffled = 0;
#define RUNNING(query) \
  if (shuffled == 0) EXPECT(query, CUDA_ERROR_NOT_READY)

// Each check gets a context of its own, so that a failure leaves nothing behind for the next.
struct Fixture {
  Fixture() {
    OK(CU(cuDevicePrimaryCtxRetain)(&context, 0));
    OK(CU(cuCtxSetCurrent)(context));
    CUmodule module = nullptr;
    OK(CU(cuModuleLoadData)(&module, kPtx));
    OK(CU(cuModuleGetFunction)(&function, module, "add_later"));
    for (CUstream* each : {&stream, &other}) OK(CU(cuStreamCreate)(each, CU_STREAM_NON_BLOCKING));
    OK(CU(cuEventCreate)(&event, CU_EVENT_DISABLE_TIMING));
    OK(CU(cuMemAlloc)(&plain, kChunk));
    OK(CU(cuMemAddressReserve)(&range, 4 * kChunk, 0, 0, 0));
    Put(plain, 0);
  }
  Fixture(const Fixture&) = delete;
  Fixture& operator=(const Fixture&) = delete;
  ~Fixture() { CU(cuDevicePrimaryCtxRelease)(0); }

  void Add(CUdeviceptr to, CUdeviceptr from, std::uint32_t addend, Word delay = 0) const {
    std::array<void*, 4> arguments{&to, &from, &addend, &delay};
    OK(CU(cuLaunchKernel)(function, 1, 1, 1, 1, 1, 1, 0, stream, arguments.data(), nullptr));
  }
  void Put(CUdeviceptr address, Word value) const {
    OK(CU(cuMemcpyAsync)(address, reinterpret_cast<CUdeviceptr>(&value), sizeof value, stream));
    OK(CU(cuStreamSynchronize)(stream));
  }
  Word Get(CUdeviceptr address) const {
    Word value = 0;
    OK(CU(cuMemcpyAsync)(reinterpret_cast<CUdeviceptr>(&value), address, sizeof value, stream));
    OK(CU(cuStreamSynchronize)(stream));
    return value;
  }

  CUcontext context = nullptr;
  CUfunction function = nullptr;
  CUstream stream = nullptr;
  CUstream other = nullptr;
  CUevent event = nullptr;
  CUdeviceptr plain = 0;
  CUdeviceptr range = 0;
};

inline CUmemGenericAllocationHandle Create(CUmemLocationType type = CU_MEM_LOCATION_TYPE_DEVICE) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {type, 0};
  std::size_t granularity = 0;
  OK(CU(cuMemGetAllocationGranularity)(&granularity, &properties,
                                       CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  EXPECT(granularity, kChunk);
  CUmemGenericAllocationHandle handle = 0;
  OK(CU(cuMemCreate)(&handle, kChunk, &properties, 0));
  return handle;
}

// Maps the handles side by side, and opens them all to the device in one call.
inline void Map(CUdeviceptr address, const std::vector<CUmemGenericAllocationHandle>& handles) {
  for (std::size_t i = 0; i < handles.size(); ++i) {
    OK(CU(cuMemMap)(address + i * kChunk, kChunk, 0, handles[i], 0));
  }
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 0},
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  OK(CU(cuMemSetAccess)(address, handles.size() * kChunk, &access, 1));
}

inline bool Passes(const char* name, void (*check)(Fixture&)) {
  try {
    Fixture fixture;
    check(fixture);
  } catch (const Mismatch& mismatch) {
    std::printf("FAIL %s: %s\n", name, mismatch.text.c_str());
    return false;
  }
  std::printf("ok   %s\n", name);
  return true;
}

#define CHECK(name) failures += Passes(#name, name) ? 0 : 1

// Returns how many failed.
int CheckGraphs();
// Prints what the driver does where CUDA promises nothing. The risky probes may fault or crash.
void ObserveGraphs();
void ObserveGraphsAtRisk();

}  // namespace conformance
