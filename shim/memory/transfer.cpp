#include "shim/memory/transfer.h"

namespace forefetch {
namespace {

// An end's address, `offset` bytes in. An array has none.
CUdeviceptr Locate(CUmemorytype type, const void* host, CUdeviceptr device, std::size_t offset) {
  if (type == CU_MEMORYTYPE_ARRAY) return 0;
  return (type == CU_MEMORYTYPE_HOST ? reinterpret_cast<CUdeviceptr>(host) : device) + offset;
}

// How far one end's planes lie apart, and which comes first. A 2D copy has one plane.
struct Planes {
  std::size_t height = 0;
  std::size_t first = 0;
};

template <typename Copy>
Transfer Decode(const Copy& copy, Planes to, Planes from, std::size_t depth) {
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

Transfer DecodeVolume(const auto& copy) {
  return Decode(copy, {copy.dstHeight, copy.dstZ}, {copy.srcHeight, copy.srcZ}, copy.Depth);
}

}  // namespace

Transfer ToTransfer(const CUDA_MEMCPY2D& copy) { return Decode(copy, {}, {}, 1); }
Transfer ToTransfer(const CUDA_MEMCPY3D& copy) { return DecodeVolume(copy); }
Transfer ToTransfer(const CUDA_MEMCPY3D_PEER& copy) { return DecodeVolume(copy); }

Transfer ToTransfer(const CUDA_MEMSET_NODE_PARAMS& fill) {
  return {{fill.dst, StridedSize(fill.width * fill.elementSize, fill.pitch, fill.height)}};
}

}  // namespace forefetch
