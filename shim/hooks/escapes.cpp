#include "shim/hooks/escapes.h"

#include <array>
#include <vector>

namespace forefetch::hooks {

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

CUresult Escape(const Call& call, CUdeviceptr address) {
  return runtime::Escape(std::array{Range{address}}, call.holder, call.driver);
}

CUresult Escape(const Call& call, const CUDA_BATCH_MEM_OP_NODE_PARAMS& batch) {
  return EscapeOperations(call, batch.paramArray, batch.count);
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
