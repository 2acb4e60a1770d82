#include "prefetch/plan/packed_choice.h"

#include <gtest/gtest.h>

#include "prefetch/model/engine_traits.h"
#include "prefetch/plan/planner.h"
#include "tests/unit/prefetch/programs.h"

namespace forefetch::testing {
namespace {

constexpr int kWeights = 100;
constexpr Bytes kWeight = MiB(100);
constexpr Bytes kModel = kWeights * kWeight;

struct PackedChoiceTest : ::testing::Test {
  Plan PlanFor(double oversubscription, double share = 0.7) const {
    Cycle cycle;
    Packables packables;
    for (int weight = 0; weight < kWeights; ++weight) {
      const UnitId unit = Unit(weight, kWeight).unit;
      cycle.uses.push_back({.tick = cycle.length, .unit = unit, .size = kWeight, .ns = kernel_ns});
      cycle.length += 12;
      const auto stored = static_cast<Bytes>(share * kWeight);
      const Bytes footprint = RoundUp(stored, MiB(2));
      if (weight % every == 0)
        packables[unit] = {stored, footprint, footprint, unchanged_for, has_changed};
    }
    Costs costs = kPinnedTraits.costs;
    costs.link_bytes_per_ns = 50;
    costs.unpack_bytes_per_ns = unpack_bytes_per_ns;
    costs.launch_ns = launch_ns;
    return MakePlan(cycle, static_cast<Bytes>(kModel / oversubscription), costs, {}, incumbents,
                    packables);
  }

  float kernel_ns = 50e3;
  double launch_ns = 3e3;
  double unpack_bytes_per_ns = 1600;
  int every = 1;
  Tick unchanged_for = kNever;
  bool has_changed = false;
  Incumbents incumbents{.laps = 100};
};

TEST_F(PackedChoiceTest, WhatFitsPackedHardlyCrossesTheLink) {
  const Plan plan = PlanFor(1.25);
  EXPECT_GT(plan.BytesIn(Form::kPackedOnCard), kModel / 2);
  EXPECT_LT(plan.bytes_per_cycle, (kModel - plan.capacity) / 3);
}

TEST_F(PackedChoiceTest, EverythingFitsAtEveryLaunch) {
  for (const double oversubscription : {1.1, 1.5, 2.0, 3.0, 8.0}) {
    const Plan plan = PlanFor(oversubscription);
    ASSERT_TRUE(plan.packs()) << oversubscription;
    std::vector<Bytes> level(plan.cycle.length, kModel + plan.packed_on_card + plan.staging);
    for (const Plan::Absence& absence : plan.absences) {
      const Tick gone = absence.evict_after + kPinnedTraits.costs.grace + 1;
      for (Tick tick = gone; tick <= absence.bring_after; ++tick)
        level[tick % plan.cycle.length] -= absence.size;
    }
    EXPECT_LE(std::ranges::max(level), plan.capacity) << oversubscription;
    EXPECT_LT(plan.bytes_per_cycle, 0.75 * static_cast<double>(kModel - plan.capacity));
  }
}

TEST_F(PackedChoiceTest, ASlowHostLeavesMoreToTheLink) {
  const Plan quick = PlanFor(1.4);
  launch_ns = 45e3;
  const Plan slow = PlanFor(1.4);
  EXPECT_TRUE(slow.packs());
  EXPECT_LT(slow.packed_on_card, quick.packed_on_card);
  launch_ns = 100e3;
  EXPECT_FALSE(PlanFor(1.4).packs());
}

TEST_F(PackedChoiceTest, AHostThatSeemsAsSlowAsTheLinkDoesNotRulePackingOut) {
  launch_ns = 58e3;  // 70 ms a lap, as for the overflow to cross.
  for (const Plan::Absence& absence : PlanFor(1.5, 1).absences)
    incumbents.streamed.insert(absence.unit);
  incumbents.laps = 2;
  EXPECT_GT(PlanFor(1.5).packed_on_card, 0);
}

TEST_F(PackedChoiceTest, KernelsThatHideTheLinkPayNothing) {
  kernel_ns = 1.2e6;
  EXPECT_FALSE(PlanFor(1.5).packs());
  EXPECT_FALSE(PlanFor(1.5).depends_on_packing);
  EXPECT_TRUE(PlanFor(4).packs());
}

TEST_F(PackedChoiceTest, AGpuThatUnpacksSlowlyIsNotAskedTo) {
  unpack_bytes_per_ns = 50;
  EXPECT_FALSE(PlanFor(1.5).packs());
}

TEST_F(PackedChoiceTest, HalfPrecisionGainsEnough) { EXPECT_TRUE(PlanFor(1.5, 0.887).packs()); }

TEST_F(PackedChoiceTest, UnitsThatPackStreamBeforeThoseThatDoNot) {
  every = 2;
  const Plan plan = PlanFor(1.5);
  EXPECT_TRUE(plan.packs());
  EXPECT_LT(plan.BytesIn(Form::kRaw), plan.BytesPlaced(Placement::kStreamed) / 10);
}

TEST_F(PackedChoiceTest, ATrifleIsNotPacked) {
  every = 50;
  kernel_ns = 500e3;
  EXPECT_FALSE(PlanFor(1.5).packs());
}

TEST_F(PackedChoiceTest, AUnitMustHaveStayedAsItIsForALapOrTwo) {
  unchanged_for = 600;
  EXPECT_FALSE(PlanFor(1.5).packs());
  EXPECT_TRUE(PlanFor(1.5).depends_on_packing);
  unchanged_for = 1200;
  EXPECT_TRUE(PlanFor(1.5).packs());
  has_changed = true;
  EXPECT_FALSE(PlanFor(1.5).packs());
  unchanged_for = 2400;
  EXPECT_TRUE(PlanFor(1.5).packs());
}

TEST_F(PackedChoiceTest, AGainThatDoesNotYetPayIsReviewed) {
  incumbents.laps = 1;
  for (int weight = 0; weight < kWeights; ++weight)
    incumbents.streamed.insert(Unit(weight, kWeight).unit);
  const Plan plan = PlanFor(3, 0.887);
  EXPECT_FALSE(plan.packs());
  EXPECT_TRUE(plan.laps_until_review);
}

}  // namespace
}  // namespace forefetch::testing
