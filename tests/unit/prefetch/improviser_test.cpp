#include "prefetch/policy/improviser.h"

#include <gtest/gtest.h>

#include <array>
#include <set>

namespace forefetch::testing {
namespace {

constexpr Bytes kSize = MiB(128);
constexpr int kUnits = 12;
constexpr Bytes kCapacity = 10 * kSize;

Use UseOf(int unit, Tick tick) { return {tick, UnitId(unit), kSize, KernelKey{1}}; }

// The units that go far once all have been read sparsely, where `standings` describes the first.
std::set<int> ChosenFar(std::span<const Standing> standings) {
  Improviser improviser([&](std::span<const UnitId> ids) {
    Census census{{standings.begin(), standings.end()}, {{UseOf(0, 0).far_key(), 1000}}};
    census.standings.resize(ids.size(), {.held = kSize, .live = kSize, .present = true});
    return census;
  });
  const Readings readings{.capacity = kCapacity, .pressed = true, .live = kUnits * kSize};
  for (int unit = 0; unit < kUnits; ++unit) improviser.OnAllocate(UnitId(unit), kSize, 0);
  Tick now = 0;
  for (; now < Tick{2} * kUnits; ++now)
    improviser.Observe(std::array{UseOf(static_cast<int>(now % kUnits), now)}, 1000, now, readings);
  Moves moves;
  improviser.Steer(moves, now, readings);
  std::set<int> far;
  for (const auto& [unit, placement] : moves.placed) {
    if (placement == Placement::kFar) far.insert(static_cast<int>(unit));
  }
  return far;
}

TEST(Improviser, LeavesFarWhatCanBeMappedWhereItIs) {
  const Standing away{.live = kSize, .copied = true};
  const Standing relayed{.live = kSize, .copied = true, .relayed = true};
  const Standing fetched{.held = kSize, .live = kSize, .present = true, .copied = true};
  const Standing resident{.held = kSize, .live = kSize, .present = true};
  EXPECT_EQ(ChosenFar(std::array{relayed, away, relayed, away}), (std::set{1, 3}));
  EXPECT_EQ(ChosenFar(std::array{relayed, fetched, relayed, away}), (std::set{1, 3}));
  EXPECT_EQ(ChosenFar(std::array{resident, relayed, resident, relayed}), (std::set{1, 3}));
}

}  // namespace
}  // namespace forefetch::testing
