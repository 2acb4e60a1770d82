// One node of a graph, in a form that outlives the graph and can be issued by itself.
#pragma once

#include <cuda.h>

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "shim/cuda/kernel.h"
#include "shim/memory/transfer.h"

namespace forefetch::graphs {

struct Record {
  CUevent event;
};
struct Wait {
  CUevent event;
};

// Empty for a node that does nothing, or nothing that can be issued by itself.
using Parameters = std::variant<std::monostate, CUDA_KERNEL_NODE_PARAMS_v2, CUDA_MEMCPY3D,
                                CUDA_MEMSET_NODE_PARAMS, CUDA_HOST_NODE_PARAMS, Record, Wait>;

Launch ToLaunch(const CUDA_KERNEL_NODE_PARAMS_v2& kernel, CUstream stream);
// Nothing unless it is a copy or a memset.
std::optional<Transfer> TransferOf(const Parameters& parameters);

class Step {
 public:
  Step() = default;
  // Copies the arguments of a kernel, which `kernel` then describes.
  Step(const Parameters& parameters, const Kernel* kernel);

  const Parameters& parameters() const { return parameters_; }
  bool empty() const { return std::holds_alternative<std::monostate>(parameters_); }
  const CUDA_KERNEL_NODE_PARAMS_v2* kernel() const {
    return std::get_if<CUDA_KERNEL_NODE_PARAMS_v2>(&parameters_);
  }
  // Whether all of a kernel's arguments are known.
  bool whole() const { return whole_; }

  // As a call of its own.
  CUresult Issue(CUstream stream) const;

  std::vector<CUlaunchAttribute> attributes;  // A kernel's.
  // The kernels just before it on its branch, where others come between them in the order of
  // running. They may have stored pointers for it to follow.
  std::vector<const Step*> earlier;

 private:
  // What `parameters_` points to.
  struct Arguments {
    std::vector<char> bytes;
    std::size_t size = 0;
    std::vector<void*> pointers;
  };

  Parameters parameters_;
  std::unique_ptr<Arguments> arguments_;
  bool whole_ = true;
};

}  // namespace forefetch::graphs
