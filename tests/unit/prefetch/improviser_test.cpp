#include "prefetch/policy/improviser.h"

#include <gtest/gtest.h>

#include <map>
#include <set>

namespace forefetch {
namespace {

constexpr Bytes kUnit = MiB(64);
constexpr int kUnits = 120;
constexpr Bytes kCapacity = 80 * kUnit;
constexpr int kTableUnits = 8;
constexpr KernelKey kProduct{16};
constexpr KernelKey kLookUp{32};

// Its engine makes every move at once.
class ImproviserTest : public ::testing::Test {
 protected:
  ImproviserTest() {
    for (int i = 0; i < kUnits; ++i) {
      improviser_.OnAllocate(Id(i), kUnit, 0);
      standings_[Id(i)].live = kUnit;
      Put(Id(i), i * kUnit < kCapacity);
    }
  }

  static UnitId Id(int index) { return static_cast<UnitId>(index); }

  // Reads `count` units from `first` on, as one extent.
  void Launch(KernelKey kernel, int first, int count = 1) {
    std::vector<Use> uses;
    for (int i = first; i < first + count; ++i)
      uses.push_back({now_, Id(i), kUnit, kernel, Evidence::kArgument, count * kUnit});
    improviser_.Observe(uses, 1e5, now_, Read());
    Steer();
    for (const Use& use : uses) {
      fetched_.erase(use.unit);
      if (standings_[use.unit].present || IsFar(use.unit)) continue;
      ++misses_;
      Put(use.unit, true);
    }
    ++now_;
    Steer();
  }

  void Layers(int from, int to) {
    for (int i = from; i < to; ++i) Launch(kProduct, i);
  }

  int FetchedAmong(int from, int to) {
    int count = 0;
    for (int i = from; i < to; ++i) count += fetched_.contains(Id(i)) ? 1 : 0;
    return count;
  }

  bool IsFar(UnitId unit) { return standings_[unit].placement == Placement::kFar; }

 private:
  Readings Read() const {
    return {.capacity = kCapacity, .missed = misses_ * kUnit, .live = kUnits * kUnit};
  }

  void Put(UnitId unit, bool on_card) {
    standings_[unit].present = on_card;
    standings_[unit].held = on_card ? kUnit : 0;
  }

  void Steer() {
    Moves moves;
    improviser_.Steer(moves, now_, Read());
    for (const auto& [unit, placement] : moves.placed) standings_[unit].placement = placement;
    for (const Move& move : moves.list) {
      if (move.kind != Move::Kind::kCopy) Put(move.unit, move.kind == Move::Kind::kBring);
      if (move.kind == Move::Kind::kBring) fetched_.insert(move.unit);
      if (move.kind == Move::Kind::kEvict) fetched_.erase(move.unit);
    }
  }

  std::map<UnitId, Standing> standings_;
  std::set<UnitId> fetched_;  // And not yet used.
  Tick now_ = 1;
  int misses_ = 0;
  Improviser improviser_{[this](std::span<const UnitId> ids) {
    Census census{.standings = {}, .far_times = {{{kLookUp, kTableUnits * kUnit}, 1e3}}};
    census.far_times[{kProduct, kTableUnits * kUnit}] = 1e8;
    census.far_times[{kProduct, kUnit}] = 1e7;
    for (const UnitId id : ids) census.standings.push_back(standings_[id]);
    return census;
  }};
};

TEST_F(ImproviserTest, WhatCameForAnAbandonedPassDoesNotHoldUpTheNext) {
  Layers(0, 100);
  Layers(0, 20);
  for (int i = 20; i < 70; ++i) {
    Launch(kProduct, i);
    EXPECT_GE(FetchedAmong(i + 1, 100), 3) << i;
  }
}

// A loader's block may hold a language model's embedding and its head side by side.
TEST_F(ImproviserTest, ADenseNeighbourOfTheSameSizeLeavesATableFar) {
  constexpr int kShared = kTableUnits - 1;
  Launch(kLookUp, 0, kTableUnits);
  Layers(kShared + kTableUnits, kUnits);
  ASSERT_TRUE(IsFar(Id(kShared)));
  Launch(kProduct, kShared, kTableUnits);
  for (int i = 0; i < kTableUnits; ++i) EXPECT_EQ(IsFar(Id(i)), i != kShared) << i;
}

TEST_F(ImproviserTest, SoDoesASmallNeighbour) {
  constexpr int kShared = kTableUnits - 1;
  Launch(kLookUp, 0, kTableUnits);
  Layers(kTableUnits, kUnits);
  ASSERT_TRUE(IsFar(Id(kShared)));
  Launch(kProduct, kShared);
  for (int i = 0; i < kTableUnits; ++i) EXPECT_EQ(IsFar(Id(i)), i != kShared) << i;
}

TEST_F(ImproviserTest, OneTableThatIsReadDenselyTellsOfItsEquals) {
  Launch(kLookUp, 0, kTableUnits);
  Launch(kLookUp, kTableUnits, kTableUnits);
  Layers(2 * kTableUnits, kUnits);
  ASSERT_TRUE(IsFar(Id(0)) && IsFar(Id(kTableUnits)));
  Launch(kProduct, 0, kTableUnits);
  for (int i = 0; i < 2 * kTableUnits; ++i) EXPECT_FALSE(IsFar(Id(i))) << i;
}

}  // namespace
}  // namespace forefetch
