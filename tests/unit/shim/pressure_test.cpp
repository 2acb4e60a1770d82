#include "shim/engines/pressure.h"

#include <gtest/gtest.h>

#include "base/counters.h"
#include "shim/cuda/launch_gate.h"

namespace forefetch {
namespace {

// How many launches must find that memory fits before pressure ends, up to `most`.
int LaunchesToEnd(Pressure& pressure, int most = 1000) {
  int launches = 0;
  for (; launches < most && !pressure.Observe(true); ++launches) ++ProcessCounters().launches;
  return launches;
}

TEST(PressureTest, EndsAtOnceTheFirstTimeAndOpensTheFastPath) {
  Pressure pressure;
  pressure.Raise();
  EXPECT_TRUE(Gate().Has(LaunchGate::kPressure));
  EXPECT_FALSE(pressure.Observe(false));
  EXPECT_EQ(LaunchesToEnd(pressure), 0);
  pressure.Lower();
  EXPECT_FALSE(Gate().Has(LaunchGate::kPressure));
}

TEST(PressureTest, ACalmThatComesInEveryStepNoLongerEndsIt) {
  Pressure pressure;
  pressure.Raise();
  ASSERT_TRUE(pressure.Observe(true));
  pressure.Lower();
  ProcessCounters().launches += 100;
  pressure.Raise();
  EXPECT_EQ(LaunchesToEnd(pressure), 200);
}

TEST(PressureTest, MemoryThatOnlyJustFitsAfterAnOverflowMustDoSoForALongStep) {
  Pressure pressure;
  pressure.Raise();
  ASSERT_FALSE(pressure.Observe(false));
  EXPECT_FALSE(pressure.Observe(true, false));
  ProcessCounters().launches += 2000;
  EXPECT_FALSE(pressure.Observe(true, false));
  EXPECT_TRUE(pressure.Observe(true, true));
  ProcessCounters().launches += 3000;
  EXPECT_TRUE(pressure.Observe(true, false));
}

TEST(PressureTest, AWarmStartWaitsForMemoryToRunShort) {
  Pressure pressure;
  pressure.Anticipate();
  EXPECT_EQ(LaunchesToEnd(pressure, 50), 50);
  EXPECT_FALSE(pressure.Observe(false));
  EXPECT_EQ(LaunchesToEnd(pressure), 0);
}

}  // namespace
}  // namespace forefetch
