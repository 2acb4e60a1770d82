#include "shim/hooks/copies.h"

#include <vector>

namespace forefetch::hooks {
namespace {

// An end's address, `offset` bytes in. An array has none.
CUdeviceptr Locate(CUmemorytype type, const void* host, CUdeviceptr device, std::size_t offset) {
  if (type == CU_MEMORYTYPE_ARRAY) return 0;
  return (type == CU_MEMORYTYPE_HOST ? AddressOf(host) : device) + offset;
}

// How far one end's planes lie apart, and which comes first. A 2D copy has one plane.
struct Planes {
  std::size_t height = 0;
  std::size_t first = 0;
};

template <typename Copy>
runtime::Transfer Decode(const Copy& copy, Planes to, Planes from, std::size_t depth) {
  const CUdeviceptr destination =
      Locate(copy.dstMemoryType, copy.dstHost, copy.dstDevice,
             (((to.first * to.height) + copy.dstY) * copy.dstPitch) + copy.dstXInBytes);
  const CUdeviceptr source =
      Locate(copy.srcMemoryType, copy.srcHost, copy.srcDevice,
             (((from.first * from.height) + copy.srcY) * copy.srcPitch) + copy.srcXInBytes);
  const auto rows = [&](CUdeviceptr address, std::size_t pitch, Planes planes) {
    return address == 0 ? Range()
                        : Range{address, StridedSize(copy.WidthInBytes, pitch, copy.Height,
                                                     pitch * planes.height, depth)};
  };
  return {rows(destination, copy.dstPitch, to), rows(source, copy.srcPitch, from),
          copy.srcMemoryType == CU_MEMORYTYPE_HOST};
}

runtime::Transfer DecodeVolume(const auto& copy) {
  return Decode(copy, {copy.dstHeight, copy.dstZ}, {copy.srcHeight, copy.srcZ}, copy.Depth);
}

// Sizes are in elements, which between two pointers are bytes. Beside an array the size comes out
// too small, which still names the right extent and never reads past a host buffer.
runtime::Transfer DecodeOperands(const CUDA_MEMCPY3D_BATCH_OP& copy) {
  const auto rows = [&extent = copy.extent](const CUmemcpy3DOperand& end) {
    if (end.type != CU_MEMCPY_OPERAND_TYPE_POINTER) return Range();
    const auto& layout = end.op.ptr;
    const std::size_t pitch = layout.rowLength != 0 ? layout.rowLength : extent.width;
    const std::size_t slice =
        pitch * (layout.layerHeight != 0 ? layout.layerHeight : extent.height);
    return Range{layout.ptr, StridedSize(extent.width, pitch, extent.height, slice, extent.depth)};
  };
  return {rows(copy.dst), rows(copy.src)};
}

}  // namespace

runtime::Transfer ToTransfer(const CUDA_MEMCPY2D& copy) { return Decode(copy, {}, {}, 1); }
runtime::Transfer ToTransfer(const CUDA_MEMCPY3D& copy) { return DecodeVolume(copy); }
runtime::Transfer ToTransfer(const CUDA_MEMCPY3D_PEER& copy) { return DecodeVolume(copy); }

CUresult SubmitBatch(const Call& call, const CUdeviceptr* destinations, const CUdeviceptr* sources,
                     const std::size_t* sizes, std::size_t count, CUstream stream) {
  if (destinations == nullptr || sources == nullptr || sizes == nullptr) return call.driver();
  std::vector<runtime::Transfer> transfers(count);
  for (std::size_t i = 0; i < count; ++i)
    transfers[i] = {{destinations[i], sizes[i]}, {sources[i], sizes[i]}};
  return runtime::Copy(transfers, call.Resolve(stream), call.driver);
}

CUresult SubmitBatch(const Call& call, const CUDA_MEMCPY3D_BATCH_OP* copies, std::size_t count,
                     CUstream stream) {
  if (copies == nullptr) return call.driver();
  std::vector<runtime::Transfer> transfers(count);
  for (std::size_t i = 0; i < count; ++i) transfers[i] = DecodeOperands(copies[i]);
  return runtime::Copy(transfers, call.Resolve(stream), call.driver);
}

}  // namespace forefetch::hooks
