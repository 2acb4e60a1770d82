#include "prefetch/model/identity.h"

#include <gtest/gtest.h>

#include <set>
#include <vector>

namespace forefetch {
namespace {

constexpr Granularity kGranularity{.smallest = MiB(2), .budget = GiB(4)};

std::vector<Bytes> Offsets(Identity identity, Bytes offset, Bytes length) {
  std::vector<Bytes> offsets;
  kGranularity.ForEachPiece(identity, offset, length,
                            [&](Granularity::Piece piece) { offsets.push_back(piece.offset); });
  return offsets;
}

TEST(GranularityTest, ARegionIsOneUnitUntilItIsCarved) {
  EXPECT_EQ(Offsets({GiB(6)}, MiB(100), MiB(60)), std::vector<Bytes>{0});
  EXPECT_EQ(Offsets({GiB(6), 0, true}, MiB(100), MiB(60)), (std::vector{MiB(96), MiB(128)}));
}

TEST(GranularityTest, OnlyATensorThatLeavesAWholeSegmentCarves) {
  EXPECT_FALSE(kGranularity.Carves(MiB(20), 0, MiB(1)));
  EXPECT_FALSE(kGranularity.Carves(GiB(6), 0, GiB(6) - MiB(1)));
  EXPECT_TRUE(kGranularity.Carves(GiB(6), 0, MiB(1)));
  EXPECT_TRUE(kGranularity.Carves(GiB(6), GiB(1), GiB(6)));
}

TEST(GranularityTest, PiecesCoverARegionOnceAndHaveNamesOfTheirOwn) {
  for (const Bytes size : {MiB(2), MiB(129) + 1, MiB(513), GiB(45) + 512}) {
    std::set<UnitId> names{kGranularity.PieceAt({size}, 0).unit};
    Bytes covered = 0;
    kGranularity.ForEachPiece({size, 0, true}, 0, size, [&](Granularity::Piece piece) {
      EXPECT_EQ(piece.offset, covered);
      EXPECT_TRUE(names.insert(piece.unit).second);
      covered += piece.size;
    });
    EXPECT_EQ(covered, RoundUp(size, Granularity::kPage));
  }
}

}  // namespace
}  // namespace forefetch
