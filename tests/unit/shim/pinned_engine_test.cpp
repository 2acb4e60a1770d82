// Orders of calls and failures that a whole program meets too rarely to be tested by one.
#include "shim/engines/pinned/pinned_engine.h"

#include <gtest/gtest.h>

#include <stdexcept>

#include "absl/time/clock.h"

namespace forefetch::pinned {
namespace {

constexpr Bytes kBlock = MiB(8);

class PinnedEngineTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(DriverSymbol("simgpuGetCounter"), nullptr) << "ctest runs this test on simgpu";
    ASSERT_EQ(Cuda().Init(0), CUDA_SUCCESS);
    ASSERT_EQ(Cuda().DevicePrimaryCtxRetain(&context_, 0), CUDA_SUCCESS);
    current_.emplace(context_);
  }

  void Start(Bytes host_budget) {
    ledger_ = std::make_unique<HostLedger>(host_budget);
    const EngineSetup setup{
        context_,
        0,
        GiB(1),
        MiB(64),
        kPinnedTraits.granularity.Under(MiB(64)),
        [this](auto /*visit*/) {
          if (neighbours_throw_) throw std::runtime_error("neighbours");
          return true;
        },
        [this] { return std::optional(std::vector{Event::RecordAll(context_)}); }};
    engine_ = std::make_unique<PinnedEngine>(setup, *ledger_, Options());
    engine_->NoteLaunchesSeen();
  }

  Region AllocateBlock() {
    Region region{next_id_++, {kBlock}};
    EXPECT_EQ(engine_->Allocate(region, false), CUDA_SUCCESS);
    return region;
  }

  void PlanToStream(const Region& region) {
    engine_->AnticipatePressure();
    engine_->Direct({.new_plan = true,
                     .placed = {{region.span(), Placement::kStreamed}},
                     .hints = {{Move::Kind::kEvict, region.span(), kNever}}});
  }

  CUcontext context_ = nullptr;
  std::optional<ScopedContext> current_;
  std::unique_ptr<HostLedger> ledger_;
  std::unique_ptr<PinnedEngine> engine_;
  tracer::AllocationId next_id_ = 0;
  bool neighbours_throw_ = false;
};

TEST_F(PinnedEngineTest, AStalePointerDoesNotReleaseAnotherLaunchsBlock) {
  Start(MiB(64));
  const Region region = AllocateBlock();
  const Access live_access{region.span(), region.range()};
  const Access stale_access{{next_id_, region.range()}, region.range()};
  const Work stale{.accesses = {&stale_access, 1}};
  const Work live{.accesses = {&live_access, 1}};

  ASSERT_EQ(engine_->Acquire(stale), CUDA_SUCCESS);
  ASSERT_EQ(engine_->Acquire(live), CUDA_SUCCESS);
  engine_->Release(stale);
  EXPECT_FALSE(engine_->GiveUpRoom(kBlock));
  engine_->Release(live);
  EXPECT_TRUE(engine_->GiveUpRoom(kBlock));
}

TEST_F(PinnedEngineTest, ABlockThatCouldNotLeaveIsLeftOutOfPlans) {
  Start(0);
  const Region region = AllocateBlock();
  const Bytes capacity = engine_->Read().capacity;
  ASSERT_TRUE(engine_->Plannable(region.span()));

  PlanToStream(region);
  const absl::Time deadline = absl::Now() + absl::Seconds(30);
  for (Work work; engine_->Plannable(region.span()) && absl::Now() < deadline; ++work.tick) {
    ASSERT_EQ(engine_->Acquire(work), CUDA_SUCCESS);
    engine_->Release(work);
    absl::SleepFor(absl::Milliseconds(1));
  }
  EXPECT_FALSE(engine_->Plannable(region.span()));
  EXPECT_EQ(engine_->Read().capacity, capacity - kBlock);
}

TEST_F(PinnedEngineTest, AnExceptionInAcquireLeavesNothingHeld) {
  Start(MiB(64));
  const Region region = AllocateBlock();
  const Access access{region.span(), region.range()};
  PlanToStream(region);
  neighbours_throw_ = true;
  EXPECT_THROW(engine_->Acquire({.accesses = {&access, 1}}), std::runtime_error);
  neighbours_throw_ = false;

  EXPECT_FALSE(Gate().Has(LaunchGate::kClosed));
  EXPECT_TRUE(engine_->GiveUpRoom(kBlock));
  engine_->Free(region);
  EXPECT_EQ(ledger_->left(), MiB(64));
}

class FailingMover final : public Mover {
 public:
  FailingMover(SegmentTable& table, Tiers& tiers) : Mover(table, tiers) {}

  int abandoned = 0;

 private:
  Outcome Begin() override { return Outcome::kIdle; }
  Outcome Advance() override { throw std::bad_alloc(); }
  void Abandon() override {
    if (++abandoned == 1) throw std::bad_alloc();
  }
};

TEST_F(PinnedEngineTest, AnExceptionInAMoverEndsOnlyTheStreaming) {
  HostLedger ledger(0);
  Tiers tiers(0, ledger);
  SegmentTable table(0);
  FailingMover mover(table, tiers);
  ASSERT_TRUE(mover.Start(context_, "failing"));
  mover.Stop();
  const absl::MutexLock lock(&table.mutex);
  EXPECT_TRUE(table.streaming_forbidden());
  EXPECT_EQ(mover.abandoned, 2);
}

}  // namespace
}  // namespace forefetch::pinned
