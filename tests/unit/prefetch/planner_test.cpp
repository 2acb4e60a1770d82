#include "prefetch/plan/planner.h"

#include <gtest/gtest.h>

#include <random>

#include "prefetch/learn/cycle_finder.h"
#include "prefetch/model/engine_traits.h"
#include "prefetch/plan/cost_model.h"
#include "prefetch/plan/timeline.h"
#include "tests/unit/prefetch/programs.h"

namespace forefetch::testing {
namespace {

// The most that the plan ever has on the card, counted without the planner's own structures.
Bytes PeakBytes(const Plan& plan, Tick grace) {
  const Tick length = plan.cycle.length;
  std::vector<Bytes> level(length, WorkingSet(plan.cycle) - plan.BytesPlaced(Placement::kFar));
  for (const Plan::Absence& absence : plan.absences) {
    for (Tick t = absence.evict_after + grace + 1; t <= absence.bring_after; ++t) {
      level[t % length] -= absence.size;
    }
  }
  return *std::ranges::max_element(level);
}

void ExpectPresentWhenUsed(const Plan& plan) {
  for (const Plan::Absence& absence : plan.absences) {
    ASSERT_LT(absence.bring_after, absence.due);
    for (const Use& use : plan.cycle.uses) {
      if (use.unit != absence.unit) continue;
      const Tick tick = use.tick > absence.evict_after ? use.tick : use.tick + plan.cycle.length;
      ASSERT_GE(tick, absence.due);
    }
  }
}

// A quick encoder, four steps of a slow denoiser, and a decoder whose activations then die.
Cycle TimedPipeline() {
  Cycle cycle;
  const auto launch = [&](int unit, Bytes size, float ns, std::int32_t dead_for = 0) {
    cycle.uses.push_back({.tick = cycle.length,
                          .unit = Unit(unit, size).unit,
                          .size = size,
                          .dead_for = dead_for,
                          .ns = ns});
    cycle.length += 8;
  };
  for (int weight = 0; weight < 40; ++weight) launch(weight, MiB(112), 2e5);
  for (int step = 0; step < 4; ++step) {
    for (int weight = 0; weight < 96; ++weight)
      launch(100 + weight, MiB(weight % 6 == 5 ? 128 : 50), 4e5);
  }
  const auto until_reuse = static_cast<std::int32_t>(cycle.length + 80);
  for (int tensor = 0; tensor < 12; ++tensor) launch(1000 + tensor, MiB(128), 1e6, until_reuse);
  return cycle;
}

double PredictedNs(const Plan& plan, const Cycle& timed) {
  std::vector<double> gpu(timed.length);
  for (const Use& use : timed.uses) gpu[use.tick] += use.ns;
  return PredictCycleNs(plan.absences, {gpu, {}}, kPinnedTraits.costs);
}

TEST(PlannerTest, WithKernelTimesItMovesMoreWhereThatIsHidden) {
  const Cycle timed = TimedPipeline();
  Cycle untimed = timed;
  double resident_ns = 0;
  for (Use& use : untimed.uses) resident_ns += std::exchange(use.ns, 0);
  const Plan by_time = MakePlan(timed, GiB(8), kPinnedTraits.costs, {}, {.laps = 10});
  const Plan by_bytes = MakePlan(untimed, GiB(8), kPinnedTraits.costs);
  ExpectPresentWhenUsed(by_time);
  EXPECT_GT(by_time.bytes_per_cycle, by_bytes.bytes_per_cycle);
  EXPECT_LT(PredictedNs(by_time, timed), 1.05 * resident_ns);
  EXPECT_GT(PredictedNs(by_bytes, timed), 1.15 * resident_ns);
}

TEST(PlannerTest, ADeadUnitLeavesFirstAndIsNoTraffic) {
  const Plan plan = MakePlan(TimedPipeline(), GiB(11), kPinnedTraits.costs);
  ASSERT_FALSE(plan.absences.empty());
  const auto blanks = std::ranges::count_if(plan.absences, &Plan::Absence::blank);
  EXPECT_GE(blanks, 6);
  EXPECT_LT(plan.bytes_per_cycle, GiB(1));
}

struct Recorded {
  const char* name;
  double furthest_next_use;  // Bytes a step, at two thirds of the touched bytes.
};

class TraceTest : public ::testing::TestWithParam<Recorded> {};

TEST_P(TraceTest, FindsTheCycleAndPlansNearTheFloor) {
  const Program program = LoadTrace(GetParam().name);
  const Tick end = program.step_starts.back();
  const Tick step = end - program.step_starts.rbegin()[1];
  const auto found = FindCycle(program.History(end));
  ASSERT_TRUE(found);
  const double steps = static_cast<double>(found->cycle.length) / static_cast<double>(step);
  ASSERT_NEAR(steps, std::round(steps), 0.01);
  ASSERT_LE(std::round(steps), 2);

  const Bytes budget = WorkingSet(program.Slice(program.step_starts[1], end)) / 3 * 2;
  for (const Tick grace : {0, 3}) {
    const Plan plan = MakePlan(found->cycle, budget, {.grace = grace, .dirty_share = 0});
    const double ratio =
        static_cast<double>(plan.bytes_per_cycle) / steps / GetParam().furthest_next_use;
    std::printf("%s, grace %d: %.3f of furthest-next-use, slack %s\n", GetParam().name,
                static_cast<int>(grace), ratio, FormatBytes(plan.slack).c_str());
    EXPECT_LE(ratio, 1.15);
    EXPECT_LE(PeakBytes(plan, grace), budget);
    ExpectPresentWhenUsed(plan);
  }
  const Bytes floor = FurthestNextUseBytes(found->cycle, budget);
  EXPECT_LE(static_cast<double>(floor) / steps, 1.03 * GetParam().furthest_next_use);
  EXPECT_GE(floor, WorkingSet(found->cycle) - budget);
}

TEST_P(TraceTest, NeedsLittleMoreThanTwoSteps) {
  const Program program = LoadTrace(GetParam().name);
  const Tick step = program.step_starts[3] - program.step_starts[2];
  const auto found = FindCycle(program.History(program.step_starts[2] + (step / 2)));
  ASSERT_TRUE(found);
  const double steps = static_cast<double>(found->cycle.length) / static_cast<double>(step);
  EXPECT_NEAR(steps, std::max(1.0, std::round(steps)), 0.02);
}

INSTANTIATE_TEST_SUITE_P(Traces, TraceTest,
                         ::testing::Values(Recorded{"llama-decode", 4.93e9},
                                           Recorded{"llama-train", 7.80e9},
                                           Recorded{"moe-decode", 2.44e9},
                                           Recorded{"dit", 2.11e9}));

Cycle Pass(int layers, Bytes size) {
  Program program;
  program.AddPass(0, layers, size);
  return program.Slice(0, std::ssize(program.launches));
}

TEST(CycleFinder, SeesNoLoopInOnePassOverLayers) {
  EXPECT_FALSE(FindCycle(Pass(100, MiB(32)).uses));
}

TEST(CycleFinder, PrefersTheOuterLoopOnceItRepeats) {
  Program program;
  const auto prompt = [&] {
    program.AddPass(0, 20, MiB(32));
    for (int step = 0; step < 6; ++step) program.AddPass(100, 30, MiB(32));
    program.AddPass(200, 10, MiB(32));
  };
  prompt();
  const Tick outer = std::ssize(program.launches);
  EXPECT_EQ(FindCycle(program.History(program.step_starts[4])).value().cycle.length, 90);
  prompt();
  prompt();
  EXPECT_EQ(FindCycle(program.History(outer + program.step_starts[4])).value().cycle.length, outer);
}

TEST(Planner, MovesNothingWhenAllFits) {
  EXPECT_TRUE(MakePlan(Pass(30, MiB(32)), MiB(32) * 31, {}).absences.empty());
}

TEST(Planner, HidesTransfersBehindKernels) {
  const Costs costs{.grace = 3, .dirty_share = 0};
  const Plan plan = MakePlan(Pass(300, MiB(32)), MiB(32) * 200, costs);
  const double total = 1.2 * static_cast<double>(plan.bytes_per_cycle) / costs.link_bytes_per_ns;
  const std::vector<double> gpu(plan.cycle.length, total / static_cast<double>(plan.cycle.length));
  EXPECT_LE(PredictCycleNs(plan.absences, {gpu, {}}, costs), 1.01 * total);
}

TEST(Planner, ReadsSparseUnitsFar) {
  const Cycle cycle = Pass(30, MiB(256));
  const auto far_bytes = [&](double share_read) {
    const double ns = share_read * static_cast<double>(MiB(256)) / Costs{}.link_bytes_per_ns;
    const FarTimes times = {{{KernelKey{}, MiB(256)}, ns}};
    return MakePlan(cycle, MiB(256) * 21, {}, times).BytesPlaced(Placement::kFar);
  };
  EXPECT_EQ(far_bytes(0.25), MiB(256) * 10);
  EXPECT_EQ(far_bytes(1.0), 0);
}

TEST(Planner, LeavesFarWhatIsFarAlready) {
  Incumbents incumbents;
  for (int id = 20; id < 30; ++id) incumbents.far.insert(Unit(id, 0).unit);
  const FarTimes times = {{{KernelKey{}, MiB(256)}, 1000}};
  const Plan plan = MakePlan(Pass(30, MiB(256)), MiB(256) * 21, {}, times, incumbents);
  for (const Plan::Unit& unit : plan.units) {
    EXPECT_EQ(unit.placement == Placement::kFar, incumbents.far.contains(unit.id));
  }
}

TEST(Planner, CountsAFreedUnitOnlyWhileItExists) {
  Cycle cycle{20, {}};
  for (int i = 0; i < 10; ++i) {
    cycle.uses.push_back({Tick{2} * i, Unit(i, 0).unit, MiB(64)});
    cycle.uses.push_back({(Tick{2} * i) + 1, Unit(i, 0).unit, 0, {}, Evidence::kFree});
  }
  EXPECT_EQ(MakePlan(cycle, MiB(128), {}).bytes_per_cycle, 0);
  EXPECT_EQ(FurthestNextUseBytes(cycle, MiB(128)), 0);
}

TEST(Planner, RandomCyclesKeepTheBudget) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (int round = 0; round < 60; ++round) {
    Cycle cycle{20 + static_cast<Tick>(random() % 200), {}};
    for (Tick tick = 0; tick < cycle.length; ++tick) {
      const auto id = static_cast<int>(random() % 60);
      cycle.uses.push_back({tick, Unit(id, 0).unit, MiB(2) * (1 + (id % 7))});
    }
    const Tick grace = round % 3;
    const Bytes budget =
        std::max(MiB(14) * (grace + 1), WorkingSet(cycle) * (2 + (round % 7)) / 10);
    const Plan plan = MakePlan(cycle, budget, {.grace = grace});
    ASSERT_LE(PeakBytes(plan, grace), budget) << round;
    ExpectPresentWhenUsed(plan);
  }
}

}  // namespace
}  // namespace forefetch::testing
