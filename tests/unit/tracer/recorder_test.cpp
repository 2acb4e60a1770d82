#include "tracer/record/recorder.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>

#include "tracer/format/profile_reader.h"

namespace forefetch::tracer {
namespace {

class RecorderTest : public ::testing::Test {
 protected:
  void TearDown() override { unlink(path_.c_str()); }

  const std::string path_ = ::testing::TempDir() + "forefetch-recorder-" + std::to_string(getpid());
};

// As a signal handler's exit() does, when it interrupts one of our calls.
TEST_F(RecorderTest, ExitUnderOneOfItsLocksDoesNotHang) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto exit_while_starting = [this] {
    AttachRuntime({.on_recording = [this](bool /*recording*/) {
      unlink(path_.c_str());
      std::exit(7);  // NOLINT(concurrency-mt-unsafe)
    }});
    StartRecording(path_).IgnoreError();
  };
  EXPECT_EXIT(exit_while_starting(), ::testing::ExitedWithCode(7), "profile is incomplete");
}

TEST_F(RecorderTest, ARangeEndsAfterEveryLaunchSoFar) {
  ASSERT_TRUE(StartRecording(path_).ok());
  Record(Launch{.index = 6});
  Record(Launch{.index = 5});  // By a slower thread.
  Record(RangeEnd{});
  const absl::StatusOr<RecordingTotals> totals = StopRecording();
  ASSERT_TRUE(totals.ok());

  LaunchIndex next = kNoLaunch;
  const auto summary = (*ProfileReader::Open(path_))->Read([&next](const Event& event) {
    if (const auto* end = std::get_if<RangeEnd>(&event)) next = end->next_launch;
  });
  EXPECT_EQ(next, 7);
  EXPECT_EQ(summary->events, totals->written);
}

}  // namespace
}  // namespace forefetch::tracer
