// What an allocation and a launch cost the program's thread. The runtime is the real one, on
// simgpu; a launch's own driver call is replaced by one that does nothing.
#include <benchmark/benchmark.h>

#include <array>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include "base/counters.h"
#include "base/driver.h"
#include "base/units.h"
#include "shim/cuda/launch_gate.h"
#include "shim/hooks/launches.h"
#include "tests/simgpu/client.h"

// The benchmarks call what the hooks would, so the runtime must behave as it does under the
// preload. NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" int __wrap_forefetch_is_preloaded() { return 1; }

namespace forefetch {
namespace {

constexpr Bytes kWeight = MiB(4);
constexpr int kLaunchesPerLayer = 8;
constexpr std::int64_t kSmallTensor = KiB(8);

void Require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "host_bench: %s\n", what);
  std::exit(1);
}

void Layer(simgpu::Gpu& /*gpu*/, const void* /*weights*/, void* /*output*/, std::size_t /*n*/) {}

// As PyTorch's elementwise kernels take: three pointers, and room for strides that is mostly left
// as the stack had it.
struct Operands {
  std::array<CUdeviceptr, 3> tensors;
  std::array<const void*, 80> leftovers;
};

void Elementwise(simgpu::Gpu& /*gpu*/, Operands /*operands*/) {}

CUfunction Load(const simgpu::Kernel& twin, const std::string& name) {
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  Require(simgpu::RegisterTwin(twin) &&
              CU(cuModuleLoadData)(&module, (".entry " + name + "(").c_str()) == CUDA_SUCCESS &&
              CU(cuModuleGetFunction)(&kernel, module, name.c_str()) == CUDA_SUCCESS,
          "this runs only on simgpu; set LD_LIBRARY_PATH to the build's sim folder");
  return kernel;
}

CUfunction Start() {
  setenv("SIMGPU_MEMORY", "512MiB", 1);
  setenv("SIMGPU_HOLLOW", "1", 1);
  setenv("SIMGPU_SETTLE_MS", "0", 1);
  setenv("FOREFETCH_QUIET", "1", 1);
  CUcontext context = nullptr;
  Require(runtime::Init([] { return Cuda().Init(0); }) == CUDA_SUCCESS &&
              CU(cuDevicePrimaryCtxRetain)(&context, 0) == CUDA_SUCCESS &&
              CU(cuCtxSetCurrent)(context) == CUDA_SUCCESS,
          "cannot start simgpu");
  return Load(simgpu::Describe<Layer>("layer"), "layer");
}

CUfunction Kernel() {
  static auto* const kKernel = Start();
  return kKernel;
}

CUresult NotRedirected() { return CUDA_ERROR_NOT_SUPPORTED; }

CUdeviceptr Allocate(Bytes size) {
  CUdeviceptr address = 0;
  Require(runtime::Allocate(&address, size, NotRedirected) == CUDA_SUCCESS, "cannot allocate");
  return address;
}

[[gnu::noinline]] CUresult IdleDriver() {
  benchmark::ClobberMemory();
  return CUDA_SUCCESS;
}

void Launch(CUfunction kernel, auto... values) {
  std::array<void*, sizeof...(values)> arguments{&values...};
  const auto driver = [] { return IdleDriver(); };
  hooks::LaunchKernel({driver, CU_STREAM_LEGACY}, kernel, 1, 1, 1, 1, 1, 1, 0, nullptr,
                      arguments.data());
}

void AllocateAndFree(benchmark::State& state) {
  Kernel();
  for ([[maybe_unused]] const auto iteration : state) {
    runtime::Free(Allocate(state.range(0)), NotRedirected);
  }
}

void AllocateAndFreeInStream(benchmark::State& state) {
  Kernel();
  for ([[maybe_unused]] const auto iteration : state) {
    CUdeviceptr address = 0;
    Require(runtime::AllocateAsync(&address, state.range(0), CU_STREAM_LEGACY, NotRedirected) ==
                CUDA_SUCCESS,
            "cannot allocate");
    runtime::FreeAsync(address, CU_STREAM_LEGACY, NotRedirected);
  }
}

void LaunchBare(benchmark::State& state) {
  for ([[maybe_unused]] const auto iteration : state) benchmark::DoNotOptimize(IdleDriver());
}

void LaunchWhenAllFits(benchmark::State& state) {
  CUfunction kernel = Kernel();
  const CUdeviceptr weights = Allocate(kWeight);
  Require(!Gate().Has(LaunchGate::kPressure), "an earlier benchmark filled the card");
  for ([[maybe_unused]] const auto iteration : state) Launch(kernel, weights, weights, kWeight);
  runtime::Free(weights, NotRedirected);
}

// PyTorch carves small tensors from blocks of 2 MiB, beside the model's many allocations.
void ReportTensor(benchmark::State& state) {
  Kernel();
  const std::int64_t size = state.range(0);
  std::vector<CUdeviceptr> blocks(100);
  for (CUdeviceptr& block : blocks) block = Allocate(kWeight);
  blocks.push_back(Allocate(RoundUp(size, MiB(2))));
  for ([[maybe_unused]] const auto iteration : state) {
    runtime::ReportTensor(blocks.back(), size);
    runtime::ReportTensor(blocks.back(), -size);
  }
  Require(std::cmp_less(size, MiB(2)) || ProcessCounters().tensors > 0,
          "the reports were not taken up");
  for (const CUdeviceptr block : blocks) runtime::Free(block, NotRedirected);
}

// A model half as large again as the card, decoding. One launch in eight names a layer's weights,
// and each makes a small tensor and frees another.
void LaunchWhenReplaying(benchmark::State& state) {
  CUfunction product = Kernel();
  static auto* const kElementwise =
      Load(simgpu::Describe<Elementwise>("elementwise"), "elementwise");
  static const CUdeviceptr kSmallBlock = Allocate(MiB(2));
  static std::vector<CUdeviceptr> weights;
  while (weights.size() < MiB(768) / kWeight) weights.push_back(Allocate(kWeight));
  Operands operands{};
  const std::array<const void*, 4> leftovers{&state, weights.data(), nullptr, &kSmallBlock};
  for (std::size_t i = 0; i < operands.leftovers.size(); ++i)
    operands.leftovers[i] = leftovers[i % leftovers.size()];

  static std::size_t launches = 0;
  const auto tensor = [](std::size_t age) {
    return kSmallBlock + ((launches - age) % kLaunchesPerLayer * kSmallTensor);
  };
  const auto next = [&] {
    runtime::ReportTensor(tensor(0), kSmallTensor);
    if (launches % kLaunchesPerLayer == 0) {
      Launch(product, weights[launches / kLaunchesPerLayer % weights.size()], tensor(0), kWeight);
    } else {
      operands.tensors = {tensor(0), tensor(1), tensor(2)};
      Launch(kElementwise, operands);
    }
    runtime::ReportTensor(tensor(2), -kSmallTensor);
    ++launches;
  };
  while (launches < 8 * weights.size() * kLaunchesPerLayer) next();
  Require(ProcessCounters().replay, "replay did not take hold");
  for ([[maybe_unused]] const auto iteration : state) next();
}

BENCHMARK(AllocateAndFree)->Arg(KiB(4))->Arg(MiB(20));
BENCHMARK(AllocateAndFreeInStream)->Arg(KiB(4))->Arg(MiB(20));
BENCHMARK(ReportTensor)->Arg(kSmallTensor)->Arg(MiB(20));
BENCHMARK(LaunchBare);
BENCHMARK(LaunchWhenAllFits);
BENCHMARK(LaunchWhenReplaying);  // Last, since it leaves the card full.

}  // namespace
}  // namespace forefetch
