#include "prefetch/learn/reach.h"

#include <gmock/gmock.h>

#include "prefetch/model/identity.h"

namespace forefetch {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr Identity kTable{GiB(1), 0};
constexpr Identity kOther{GiB(1), 1};

Use At(Tick tick, Identity identity, std::uint64_t piece, Evidence evidence = Evidence::kFault) {
  return {tick, identity.Piece(piece), MiB(8), {}, evidence};
}

std::vector<UnitId> Implied(const Reach& reach, const Use& argument) {
  Cycle cycle{argument.tick + 1, {argument}};
  reach.Extend(cycle);
  std::vector<UnitId> units;
  for (const Use& use : cycle.uses) {
    if (use.evidence == Evidence::kImplied) units.push_back(use.unit);
  }
  return units;
}

TEST(Reach, OneLaunchsFaultsHoldForEveryLaunchThatNamesThePiece) {
  const std::vector history = {At(0, kTable, 4, Evidence::kArgument)};
  std::vector faults = {At(0, kTable, 5), At(0, kTable, 7)};
  Reach reach;
  EXPECT_EQ(reach.Absorb(faults, history), MiB(24));
  EXPECT_THAT(faults, IsEmpty());
  EXPECT_THAT(Implied(reach, At(9, kTable, 4, Evidence::kArgument)),
              ElementsAre(kTable.Piece(5), kTable.Piece(6), kTable.Piece(7)));
  EXPECT_THAT(Implied(reach, At(9, kTable, 4, Evidence::kDoubtful)), IsEmpty());

  Cycle cycle{1, history};
  reach.Extend(cycle);
  Reach relearned;
  relearned.Relearn(cycle);
  EXPECT_EQ(Implied(relearned, history[0]), Implied(reach, history[0]));
}

TEST(Reach, ScatteredEarlierAndForeignFaultsImplyNothing) {
  const std::vector history = {At(0, kTable, 4, Evidence::kArgument)};
  std::vector faults = {At(0, kTable, 3), At(0, kTable, 90), At(0, kOther, 5), At(1, kTable, 5)};
  std::ranges::sort(faults, {}, [](const Use& use) { return std::pair(use.tick, use.unit); });
  Reach reach;
  EXPECT_EQ(reach.Absorb(faults, history), 0);
  EXPECT_EQ(faults.size(), 4);
  EXPECT_THAT(Implied(reach, history[0]), IsEmpty());
}

}  // namespace
}  // namespace forefetch
