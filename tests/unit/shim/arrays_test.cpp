#include "shim/memory/arrays.h"

#include <gtest/gtest.h>

#include <array>

namespace forefetch {
namespace {

constexpr Range kPool{1000, 9000};
constexpr std::array<char, 3> kHandles{};

Arrays Two() {
  Arrays arrays;
  EXPECT_TRUE(arrays.Add(kHandles.data(), {1100, 900}));
  EXPECT_TRUE(arrays.Add(&kHandles[1], {2500, 2500}));
  return arrays;
}

TEST(ArraysTest, AnUnknownAllocationLiesBetweenTheKnownAndIsNoLargerThanSaid) {
  const Arrays arrays = Two();
  EXPECT_EQ(arrays.Around(2200, 5000), (Range{2000, 500}));
  EXPECT_EQ(arrays.Around(2200, 100), (Range{2101, 199}));
  EXPECT_EQ(arrays.Around(5000, 700), (Range{5000, 700}));
}

TEST(ArraysTest, NeitherOfTwoThatOverlapIsBelieved) {
  Arrays arrays = Two();
  EXPECT_FALSE(arrays.Add(&kHandles[2], {2500, 10}));
  EXPECT_EQ(arrays.At(2500), std::nullopt);
  EXPECT_EQ(arrays.bytes(), 900);
}

TEST(ArraysTest, AFreeBlockFitsOnlyWhereNoArrayIs) {
  Arrays arrays = Two();
  EXPECT_EQ(arrays.WidestGapBefore(kPool, 5100), 500);
  EXPECT_EQ(arrays.WidestGapBefore(kPool, 7000), 2000);
  arrays.Remove(kHandles.data());
  EXPECT_EQ(arrays.WidestGapBefore(kPool, 5100), 1500);
}

}  // namespace
}  // namespace forefetch
