#include "shim/graphs/slices.h"

#include "absl/cleanup/cleanup.h"
#include "base/log.h"
#include "shim/cuda/cuda_handles.h"

namespace forefetch::graphs {
namespace {

// Launching a graph costs about as much as launching four kernels.
constexpr std::size_t kShortestSlice = 8;
constexpr std::uint64_t kSightingsToBuild = 3;
constexpr std::size_t kMostSlices = 512;

CUresult Build(std::span<const Step* const> kernels, CUgraphExec& executable) {
  const RelaxedCapture relaxed;
  CUgraph graph = nullptr;
  CUresult result = Cuda().GraphCreate(&graph, 0);
  if (result != CUDA_SUCCESS) return result;
  const absl::Cleanup destroy = [&] { Cuda().GraphDestroy(graph); };
  CUgraphNode last = nullptr;
  for (const Step* step : kernels) {
    CUgraphNode before = last;
    result =
        Cuda().GraphAddKernelNode(&last, graph, &before, before != nullptr ? 1 : 0, step->kernel());
    for (const CUlaunchAttribute& attribute : step->attributes) {
      if (result == CUDA_SUCCESS)
        result = Cuda().GraphKernelNodeSetAttribute(last, attribute.id, &attribute.value);
    }
    if (result != CUDA_SUCCESS) return result;
  }
  return Cuda().GraphInstantiateWithFlags(&executable, graph, 0);
}

}  // namespace

void Slices::Destroy::operator()(CUgraphExec executable) const {
  Cuda().GraphExecDestroy(executable);
}

CUgraphExec Slices::Find(std::size_t position, std::span<const Step* const> kernels) {
  if (kernels.size() < kShortestSlice) return nullptr;
  const std::pair key(position, kernels.size());
  if (slices_.size() >= kMostSlices && !slices_.contains(key)) Clear();
  Slice& slice = slices_[key];
  if (++slice.sightings == kSightingsToBuild) {
    CUgraphExec executable = nullptr;
    if (const CUresult result = Build(kernels, executable); result == CUDA_SUCCESS) {
      slice.executable.reset(executable);
    } else {
      FOREFETCH_WARN_ONCE("cannot make a slice of a graph (%s), so its kernels run one by one",
                          ErrorName(result));
    }
  }
  return slice.executable.get();
}

}  // namespace forefetch::graphs
