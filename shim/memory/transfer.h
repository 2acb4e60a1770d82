// The addresses that a copy or a memset touches.
#pragma once

#include <cuda.h>

#include <cstddef>

#include "shim/memory/range.h"

namespace forefetch {

// An end has addresses of any kind, host or device, from its first byte to its last. Its address is
// 0 where there is none.
struct Transfer {
  Range destination{};
  Range source{};
  bool source_is_host = false;  // As the call's name has it. The driver's word comes first.
};

// Bytes from the start of the first row to the end of the last.
constexpr std::size_t StridedSize(std::size_t width, std::size_t pitch, std::size_t rows,
                                  std::size_t slice = 0, std::size_t slices = 1) {
  if (width == 0 || rows == 0 || slices == 0) return 0;
  return ((slices - 1) * slice) + ((rows - 1) * pitch) + width;
}

Transfer ToTransfer(const CUDA_MEMCPY2D& copy);
Transfer ToTransfer(const CUDA_MEMCPY3D& copy);
Transfer ToTransfer(const CUDA_MEMCPY3D_PEER& copy);
Transfer ToTransfer(const CUDA_MEMSET_NODE_PARAMS& fill);

}  // namespace forefetch
