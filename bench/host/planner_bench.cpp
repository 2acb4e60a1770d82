// What the learner's thread spends on a cycle of a given number of launches.
#include <benchmark/benchmark.h>

#include <vector>

#include "prefetch/learn/cycle_finder.h"
#include "prefetch/model/engine_traits.h"
#include "prefetch/plan/planner.h"
#include "prefetch/plan/timeline.h"
#include "prefetch/policy/replayer.h"

namespace forefetch {
namespace {

// A training step: forward through the layers and back, with scratch memory that rotates. One
// launch in eight names a layer's weights.
std::vector<Use> History(Tick length, Tick laps) {
  constexpr Tick kLaunchesPerLayer = 8;
  constexpr Tick kScratchUnits = 5;
  std::vector<Use> uses;
  for (Tick tick = 0; tick < length * laps; ++tick) {
    const Tick at = tick % length;
    uses.push_back({tick,
                    Identity{MiB(20), static_cast<std::uint32_t>(at % kScratchUnits)}.Piece(0),
                    MiB(20)});
    if (at % kLaunchesPerLayer != 0) continue;
    const auto layer = static_cast<std::uint32_t>(std::min(at, length - at) / kLaunchesPerLayer);
    const Bytes size = MiB(32) * (1 + (layer % 3));
    uses.push_back({tick, Identity{size, layer}.Piece(0), size});
  }
  return uses;
}

void FindTheCycle(benchmark::State& state) {
  const std::vector<Use> history = History(state.range(0), 3);
  for ([[maybe_unused]] const auto iteration : state) {
    const std::optional<FoundCycle> found = FindCycle(history);
    if (!found || found->cycle.length != state.range(0)) state.SkipWithError("wrong cycle");
  }
}

void PlanTheCycle(benchmark::State& state) {
  const Cycle cycle{state.range(0), History(state.range(0), 1)};
  const Bytes capacity = WorkingSet(cycle) / 3 * 2;
  for ([[maybe_unused]] const auto iteration : state) {
    const Replayer replayer(MakePlan(cycle, capacity, kPinnedTraits.costs));
    benchmark::DoNotOptimize(FurthestNextUseBytes(cycle, capacity));
    if (replayer.plan().absences.empty()) state.SkipWithError("nothing streams");
  }
}

BENCHMARK(FindTheCycle)->Arg(10'000)->Arg(100'000)->Unit(benchmark::kMillisecond);
BENCHMARK(PlanTheCycle)->Arg(10'000)->Arg(100'000)->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace forefetch
