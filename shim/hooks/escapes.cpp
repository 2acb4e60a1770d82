#include "shim/hooks/escapes.h"

#include <array>
#include <vector>

#include "shim/hooks/copies.h"

namespace forefetch::hooks {
namespace {

CUresult EscapeKernel(const Call& call, const auto& node) {
  CUfunction function = node.func;
  if constexpr (requires { node.kern; }) {
    if (function == nullptr) function = reinterpret_cast<CUfunction>(node.kern);
  }
  return runtime::EscapeArguments({function, call.default_stream, node.kernelParams, node.extra},
                                  call.holder, call.driver);
}

CUresult EscapeFill(const Call& call, const auto& fill) {
  const Range rows{fill.dst, StridedSize(fill.width * fill.elementSize, fill.pitch, fill.height)};
  return runtime::Escape({&rows, 1}, call.holder, call.driver);
}

CUresult EscapeOperations(const Call& call, const CUstreamBatchMemOpParams* operations,
                          unsigned count) {
  std::vector<Range> ranges;
  for (unsigned i = 0; operations != nullptr && i < count; ++i) {
    const CUstreamBatchMemOpType type = operations[i].operation;
    if (type == CU_STREAM_MEM_OP_WAIT_VALUE_32 || type == CU_STREAM_MEM_OP_WAIT_VALUE_64) {
      ranges.push_back({operations[i].waitValue.address});
    } else if (type == CU_STREAM_MEM_OP_WRITE_VALUE_32 || type == CU_STREAM_MEM_OP_WRITE_VALUE_64) {
      ranges.push_back({operations[i].writeValue.address});
    }
  }
  return runtime::Escape(ranges, call.holder, call.driver);
}

}  // namespace

CUresult Escape(const Call& call, CUdeviceptr address) {
  return runtime::Escape(std::array{Range{address}}, call.holder, call.driver);
}

CUresult Escape(const Call& call, const CUDA_KERNEL_NODE_PARAMS_v1& kernel) {
  return EscapeKernel(call, kernel);
}

CUresult Escape(const Call& call, const CUDA_KERNEL_NODE_PARAMS_v2& kernel) {
  return EscapeKernel(call, kernel);
}

CUresult Escape(const Call& call, const CUDA_MEMCPY3D& copy) {
  const runtime::Transfer transfer = ToTransfer(copy);
  return runtime::Escape(std::array{transfer.destination, transfer.source}, call.holder,
                         call.driver);
}

CUresult Escape(const Call& call, const CUDA_MEMSET_NODE_PARAMS& fill) {
  return EscapeFill(call, fill);
}

CUresult Escape(const Call& call, const CUDA_BATCH_MEM_OP_NODE_PARAMS& batch) {
  return EscapeOperations(call, batch.paramArray, batch.count);
}

CUresult Escape(const Call& call, const CUgraphNodeParams& node) {
  switch (node.type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
      return EscapeKernel(call, node.kernel);
    case CU_GRAPH_NODE_TYPE_MEMCPY:
      return Escape(call, node.memcpy.copyParams);
    case CU_GRAPH_NODE_TYPE_MEMSET:
      return EscapeFill(call, node.memset);
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
      return EscapeOperations(call, node.memOp.paramArray, node.memOp.count);
    default:
      return call.driver();
  }
}

CUresult Escape(const Call& call, const CUDA_RESOURCE_DESC& resource) {
  if (resource.resType == CU_RESOURCE_TYPE_LINEAR) return Escape(call, resource.res.linear.devPtr);
  if (resource.resType == CU_RESOURCE_TYPE_PITCH2D)
    return Escape(call, resource.res.pitch2D.devPtr);
  return call.driver();
}

CUresult OperateOnMemory(const Call& call, CUstream /*stream*/, unsigned count,
                         const CUstreamBatchMemOpParams* operations, unsigned /*flags*/) {
  return EscapeOperations(call, operations, count);
}

CUresult Decompress(const Call& call, const CUmemDecompressParams* jobs, std::size_t count,
                    unsigned /*flags*/, std::size_t* /*failed_index*/, CUstream /*stream*/) {
  std::vector<Range> ranges;
  for (std::size_t i = 0; jobs != nullptr && i < count; ++i) {
    ranges.insert(
        ranges.end(),
        {{AddressOf(jobs[i].src)}, {AddressOf(jobs[i].dst)}, {AddressOf(jobs[i].dstActBytes)}});
  }
  return runtime::Escape(ranges, call.holder, call.driver);
}

}  // namespace forefetch::hooks
