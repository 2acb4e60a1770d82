#include "tracer/cupti/attributor.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tracer/record/address_map.h"

namespace forefetch::tracer {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Expect = Attributor::Expect;

constexpr std::uint64_t kMillisecond = 1'000'000;

class AttributorTest : public ::testing::Test {
 protected:
  // Correlation ids are launch indices plus 100, and times are in milliseconds.
  void Submit(LaunchIndex launch, Expect expect = Expect::kRecord) {
    attributor_.Submitted(static_cast<std::uint32_t>(launch + 100), launch, expect, 0);
  }
  void Finish(LaunchIndex launch, std::uint64_t start, std::uint64_t end, Processor device = 0) {
    attributor_.Ran(device, start * kMillisecond, end * kMillisecond,
                    {attributor_.Close(static_cast<std::uint32_t>(launch + 100))});
  }
  void Fault(std::uint64_t time_ns, Processor device = 0) {
    attributor_.Hold(GpuFault{.time_ns = time_ns, .device = device});
  }
  std::vector<LaunchIndex> SettleAfter(int seconds = 0) {
    std::vector<LaunchIndex> launches;
    attributor_.Settle(now_ += std::chrono::seconds(seconds), [&](const Attributor::Held& held) {
      launches.push_back(std::get<GpuFault>(held).culprit.launch);
    });
    return launches;
  }

  Attributor attributor_;
  Attributor::HostTime now_{std::chrono::seconds(1)};
};

TEST_F(AttributorTest, HoldsAFaultUntilItsKernelEnds) {
  Submit(0);
  Submit(1);
  Fault(15 * kMillisecond);
  Fault(20 * kMillisecond);
  EXPECT_THAT(SettleAfter(), IsEmpty());
  Finish(0, 10, 20);
  EXPECT_THAT(SettleAfter(5), ElementsAre(0));
  Finish(1, 20, 30);
  EXPECT_THAT(SettleAfter(), ElementsAre(1));
}

TEST_F(AttributorTest, SeparatesDevicesAndSeesPastAShortConcurrentKernel) {
  for (const LaunchIndex launch : {0, 1, 2}) Submit(launch);
  Finish(1, 12, 13);
  Finish(2, 10, 30, /*device=*/1);
  Finish(0, 10, 30);
  Fault(20 * kMillisecond);
  Fault(20 * kMillisecond, /*device=*/1);
  EXPECT_THAT(SettleAfter(), ElementsAre(0, 2));
}

TEST_F(AttributorTest, AllowsForClockSkewAndNoMore) {
  Submit(0);
  Finish(0, 10, 20);
  Fault((10 * kMillisecond) - 3000);
  Fault(5 * kMillisecond);
  EXPECT_THAT(SettleAfter(), ElementsAre(0));
  EXPECT_THAT(SettleAfter(2), ElementsAre(kNoLaunch));
}

TEST_F(AttributorTest, GivesUpOnRecordsThatNeverCome) {
  Submit(0, Expect::kMaybe);
  Submit(1);
  Submit(2);
  Finish(1, 10, 20);
  Fault(25 * kMillisecond);
  EXPECT_THAT(SettleAfter(), IsEmpty());
  EXPECT_THAT(SettleAfter(5), IsEmpty());
  SettleAfter(60);
  EXPECT_THAT(SettleAfter(5), ElementsAre(kNoLaunch));
  EXPECT_EQ(attributor_.progress().finished, 0);
  attributor_.Finished(102);
  EXPECT_EQ(attributor_.progress().finished, 2);
  EXPECT_EQ(attributor_.progress().reported, 1);
}

TEST_F(AttributorTest, ReleasesFaultsRatherThanGrowWithoutLimit) {
  Submit(0);
  while (!attributor_.overfull()) Fault(kMillisecond);
  EXPECT_FALSE(SettleAfter().empty());
  EXPECT_FALSE(attributor_.overfull());
}

TEST(AddressMapTest, ALateFaultGoesToTheAllocationThatHadTheAddress) {
  AddressMap map;
  map.Add({.time_ns = 10, .id = 1, .address = 1000, .size = 100});
  map.Remove({.time_ns = 20, .id = 1});
  map.Add({.time_ns = 30, .id = 2, .address = 1040, .size = 100});
  EXPECT_FALSE(map.Add({.time_ns = 35, .id = 2, .address = 1040, .size = 100}));
  EXPECT_EQ(map.Find(1050, 15).allocation, 1);
  EXPECT_EQ(map.Find(1050, 15).offset, 50);
  EXPECT_EQ(map.Find(1050, 31).allocation, 2);
  EXPECT_EQ(map.Find(1140, 31).allocation, kNoAllocation);
}

}  // namespace
}  // namespace forefetch::tracer
