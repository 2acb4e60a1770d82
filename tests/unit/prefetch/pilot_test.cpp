#include "prefetch/policy/pilot.h"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>

#include "prefetch/learn/cycle_finder.h"
#include "tests/unit/prefetch/programs.h"

namespace forefetch::testing {
namespace {

// Makes every move as soon as it may, and counts what launches needed without one.
class ObedientEngine {
 public:
  explicit ObedientEngine(Bytes capacity) : capacity_(capacity) {}

  Readings Read() const { return {capacity_, missed_, pressed, pressed}; }
  Survey TakeSurvey() const { return {capacity_, {.grace = kGrace}}; }

  void Make(const Moves& moves) {
    if (moves.stand_down) planned = false;
    if (moves.plan != nullptr) {
      planned = true;
      cycle_lengths.insert(moves.plan->cycle.length);
    }
    for (const Move& move : moves.list) {
      log.emplace_back(launches_, move.kind, move.unit, move.due);
      if (move.kind == Move::Kind::kEvict) {
        leaving_[move.unit] = kGrace;
      } else if (move.kind == Move::Kind::kBring) {
        leaving_.erase(move.unit);
        fetches += on_card_.insert(move.unit).second ? 1 : 0;
      }
    }
  }

  void FinishLaunch() {
    ++launches_;
    for (auto it = leaving_.begin(); it != leaving_.end();) {
      if (it->second-- > 0) {
        ++it;
      } else {
        on_card_.erase(it->first);
        it = leaving_.erase(it);
      }
    }
  }

  void Touch(const Need& need) {
    leaving_.erase(need.unit);
    if (on_card_.insert(need.unit).second) missed_ += need.size;
  }

  bool pressed = true;
  bool planned = false;
  int fetches = 0;
  std::vector<std::tuple<Tick, Move::Kind, UnitId, Tick>> log;
  std::set<Tick> cycle_lengths;  // Of every plan so far.

 private:
  static constexpr Tick kGrace = 3;

  Bytes capacity_;
  std::map<UnitId, Tick> leaving_;
  Tick launches_ = 0;
  Bytes missed_ = 0;
  std::set<UnitId> on_card_;
};

struct Flight {
  explicit Flight(Bytes capacity) : engine(capacity), pilot({.on_lap = [this] { ++laps; }}) {}

  // Runs the launches not yet run, up to `end`, and returns the bytes that they missed.
  Bytes Run(const Program& program, Tick end = kNever) {
    const Bytes before = engine.Read().missed;
    for (; next < std::min<Tick>(end, std::ssize(program.launches)); ++next) {
      std::vector<Need> needs = program.launches[next];
      const Tick tick = pilot.now();
      if (lets_by && needs.empty() && pilot.LetBy(0)) {
        ++let_by;
      } else {
        engine.Make(pilot.BeforeLaunch({}, 0, needs, engine.Read()));
        for (const Need& need : needs) engine.Touch(need);
        engine.Make(pilot.AfterLaunch(tick, engine.Read()));
        if (pilot.wants_survey()) pilot.Study(engine.TakeSurvey());
      }
      engine.FinishLaunch();
    }
    return engine.Read().missed - before;
  }

  ObedientEngine engine;
  Pilot pilot;
  Tick next = 0;
  int laps = 0;
  bool lets_by = false;
  int let_by = 0;
};

constexpr Bytes kLayer = MiB(32);

class PilotTest : public ::testing::Test {
 protected:
  Bytes RunPasses(int count, int first = 0, int skipped = -1) {
    for (int i = 0; i < count; ++i) program_.AddPass(first, 60, kLayer, skipped);
    return flight_.Run(program_);
  }

  // A launch for each layer, as when a model is initialised or converted.
  void Load(int passes, int stride = 1) {
    for (int i = 0; i < passes * 60; ++i) program_.Launch({Unit(i * stride % 60, kLayer)});
    flight_.Run(program_);
  }

  bool StartWarm() {
    Program earlier;
    earlier.AddPass(0, 60, kLayer);
    return flight_.pilot.WarmStart(earlier.Slice(0, 180), flight_.engine.TakeSurvey());
  }

  Program program_;
  Flight flight_{40 * kLayer};
};

TEST_F(PilotTest, ReplaysAcrossTheWrapWithoutMisses) {
  RunPasses(2);
  const int before = flight_.engine.fetches;
  EXPECT_EQ(RunPasses(4), 0);
  EXPECT_GE(flight_.engine.fetches - before, 4 * 21);
  EXPECT_LE(flight_.engine.fetches - before, 4 * 26);
  EXPECT_GE(flight_.laps, 4);
}

TEST_F(PilotTest, RecoversFromASkippedLayer) {
  RunPasses(3);
  for (int skipped = 0; skipped < 60; skipped += 7) EXPECT_LE(RunPasses(1, 0, skipped), 2 * kLayer);
  RunPasses(3);
  EXPECT_EQ(RunPasses(2), 0);
}

TEST_F(PilotTest, ResynchronisesAfterAnAbandonedPass) {
  RunPasses(3);
  program_.AddPass(0, 25, kLayer);
  EXPECT_LE(RunPasses(1), 3 * kLayer);
  RunPasses(4);
  EXPECT_EQ(RunPasses(2), 0);
}

TEST_F(PilotTest, StrayMatchesDoNotMoveIt) {
  RunPasses(3);
  std::mt19937 random(7);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (int pass = 0; pass < 6; ++pass) {
    program_.AddPass(0, 60, kLayer);
    program_.launches.rbegin()[random() % 180].push_back(
        Unit(static_cast<int>(random() % 60), kLayer));
    EXPECT_LE(flight_.Run(program_), 2 * kLayer);
    EXPECT_TRUE(flight_.engine.planned);
  }
}

TEST_F(PilotTest, AStrayMatchInEveryLayerIsFetchedAtMostTwice) {
  RunPasses(3);
  Bytes missed = 0;
  for (int stray = 0; stray < 6; ++stray) {
    RunPasses(3);
    program_.AddPass(0, 60, kLayer);
    for (int layer = 0; layer < 30; ++layer) {
      program_.launches.rbegin()[3L * layer].push_back(Unit(stray, kLayer));
    }
    const Bytes now_missed = flight_.Run(program_);
    EXPECT_LE(now_missed, 2 * kLayer);
    missed += now_missed;
  }
  EXPECT_GT(missed, 0);
}

TEST_F(PilotTest, ReturnsToAnEarlierPhaseWithinItsFirstPass) {
  RunPasses(4);
  RunPasses(5, 100);
  EXPECT_EQ(RunPasses(1, 100), 0);
  RunPasses(1);
  EXPECT_TRUE(flight_.engine.planned);
  RunPasses(1);
  EXPECT_EQ(RunPasses(1), 0);
}

TEST_F(PilotTest, StandsDownForRandomAccess) {
  RunPasses(3);
  std::mt19937 random(3);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (int i = 0; i < 600; ++i)
    program_.Launch({Unit(100 + static_cast<int>(random() % 200), kLayer)});
  flight_.Run(program_);
  EXPECT_FALSE(flight_.engine.planned);
}

TEST_F(PilotTest, StandsDownWhileMemoryFitsAndResumesAfterwards) {
  RunPasses(3);
  flight_.engine.pressed = false;
  RunPasses(2);
  EXPECT_FALSE(flight_.engine.planned);
  flight_.engine.pressed = true;
  RunPasses(2);
  EXPECT_TRUE(flight_.engine.planned);
  EXPECT_EQ(RunPasses(2), 0);
}

TEST_F(PilotTest, WarmStartMissesNothingInTheFirstPass) {
  ASSERT_TRUE(StartWarm());
  EXPECT_EQ(RunPasses(2), 0);
}

TEST_F(PilotTest, LettingLaunchesByChangesNoMove) {
  for (int i = 0; i < 4 * 60; ++i) {
    program_.Launch({Unit(i % 60, kLayer)});
    for (int idle = i % 60 * 7 % 50; idle > 0; --idle) program_.Launch({});
  }
  Flight hasty(40 * kLayer);
  hasty.lets_by = true;
  for (Flight* flight : {&flight_, &hasty}) {
    const Cycle cycle = program_.Slice(0, std::ssize(program_.launches) / 4);
    ASSERT_TRUE(flight->pilot.WarmStart(cycle, flight->engine.TakeSurvey()));
    EXPECT_EQ(flight->Run(program_), 0);
  }
  EXPECT_GT(hasty.let_by, std::ssize(program_.launches) * 3 / 4);
  EXPECT_EQ(hasty.engine.log, flight_.engine.log);
}

TEST_F(PilotTest, WarmStartOutlastsLoading) {
  ASSERT_TRUE(StartWarm());
  Load(3);
  EXPECT_EQ(RunPasses(4), 0);
  EXPECT_EQ(flight_.engine.cycle_lengths, std::set<Tick>{180});
}

TEST_F(PilotTest, WarmStartOutlastsLoadingInAnotherOrder) {
  ASSERT_TRUE(StartWarm());
  Load(3, 23);
  RunPasses(1);
  EXPECT_EQ(RunPasses(3), 0);
  EXPECT_EQ(flight_.engine.cycle_lengths, std::set<Tick>{180});
}

TEST_F(PilotTest, WarmStartGivesWayToALoopOfAnotherTiming) {
  ASSERT_TRUE(StartWarm());
  Load(10);
  EXPECT_EQ(flight_.engine.cycle_lengths, (std::set<Tick>{60, 180}));
}

class PilotTraceTest : public ::testing::TestWithParam<const char*> {};

TEST_P(PilotTraceTest, IsSteadyFromTheFourthStep) {
  const Program program = LoadTrace(GetParam());
  const Bytes touched =
      WorkingSet(program.Slice(program.step_starts[1], program.step_starts.back()));
  Flight flight(touched / 3 * 2);
  flight.Run(program, program.step_starts[3]);
  ASSERT_TRUE(flight.engine.planned);
  const int before = flight.engine.fetches;
  const Bytes steps = program.step_starts.size() - 4;
  const Bytes missed = flight.Run(program) / steps;
  std::printf("%s: %s missed a step\n", GetParam(), FormatBytes(missed).c_str());
  // The traces keep their false pointer matches, which no plan can foresee.
  EXPECT_LE(missed, touched / 40);
  EXPECT_GT(flight.engine.fetches, before);
}

TEST_P(PilotTraceTest, KeepsAWarmPlanFromLoadingToTheEnd) {
  const Program program = LoadTrace(GetParam());
  const Cycle recorded = program.Slice(program.step_starts.rbegin()[1], program.step_starts.back());
  Flight flight(WorkingSet(recorded) / 3 * 2);
  ASSERT_TRUE(flight.pilot.WarmStart(recorded, flight.engine.TakeSurvey()));
  flight.Run(program);
  EXPECT_EQ(flight.engine.cycle_lengths, std::set<Tick>{recorded.length});
}

INSTANTIATE_TEST_SUITE_P(Traces, PilotTraceTest,
                         ::testing::Values("llama-decode", "llama-train", "moe-decode", "dit"));

}  // namespace
}  // namespace forefetch::testing
