#include "shim/hooks/copies.h"

#include <gtest/gtest.h>

#include <tuple>

namespace forefetch::hooks {
namespace {

auto Fields(const Transfer& transfer) {
  return std::tuple(transfer.destination, transfer.source, transfer.source_is_host);
}

TEST(ToTransfer, EachEndReachesToTheEndOfItsOwnLastRow) {
  const CUDA_MEMCPY2D copy = {.srcXInBytes = 8,
                              .srcY = 2,
                              .srcMemoryType = CU_MEMORYTYPE_HOST,
                              .srcHost = reinterpret_cast<void*>(10000),
                              .srcDevice = 1,
                              .srcPitch = 100,
                              .dstY = 1,
                              .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                              .dstDevice = 50000,
                              .dstPitch = 512,
                              .WidthInBytes = 40,
                              .Height = 3};
  EXPECT_EQ(Fields(ToTransfer(copy)), Fields({{50512, (2 * 512) + 40}, {10208, 240}, true}));
}

TEST(ToTransfer, FindsAUnifiedAddressInTheDeviceField) {
  const CUDA_MEMCPY3D copy = {.srcZ = 2,
                              .srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                              .srcDevice = 10000,
                              .srcPitch = 64,
                              .srcHeight = 4,
                              .dstMemoryType = CU_MEMORYTYPE_ARRAY,
                              .dstDevice = 1,
                              .WidthInBytes = 16,
                              .Height = 2,
                              .Depth = 3};
  EXPECT_EQ(Fields(ToTransfer(copy)), Fields({{}, {10512, 512 + 64 + 16}, false}));
}

TEST(ToTransfer, SizesACopyFromAnArrayByItsDestination) {
  CUDA_MEMCPY3D_PEER copy = {.srcMemoryType = CU_MEMORYTYPE_ARRAY,
                             .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                             .dstDevice = 50000,
                             .dstPitch = 128,
                             .dstHeight = 2,
                             .WidthInBytes = 16,
                             .Height = 2,
                             .Depth = 2};
  EXPECT_EQ(Fields(ToTransfer(copy)), Fields({{50000, 256 + 128 + 16}, {}, false}));
  copy.Height = 0;
  EXPECT_EQ(ToTransfer(copy).destination.size, 0U);
}

}  // namespace
}  // namespace forefetch::hooks
