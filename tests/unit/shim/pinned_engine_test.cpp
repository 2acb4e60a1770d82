// Orders of calls and failures that a whole program meets too rarely to be tested by one.
#include "shim/engines/pinned/pinned_engine.h"

#include <gtest/gtest.h>

#include <stdexcept>

#include "absl/time/clock.h"
#include "base/counters.h"
#include "tests/unit/shim/simgpu_fixture.h"

namespace forefetch::pinned {
namespace {

constexpr Bytes kBlock = MiB(8);

class PinnedEngineTest : public SimgpuTest {
 protected:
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

TEST_F(PinnedEngineTest, ATensorWithNoBackingAwaitsTheNextLaunch) {
  Start(MiB(64));
  const Region region = AllocateBlock();
  engine_->Abandon(region.span());
  ASSERT_TRUE(engine_->GiveUpRoom(kBlock));
  EXPECT_FALSE(engine_->AwaitsLaunch());
  engine_->Revive(region.span());
  EXPECT_TRUE(engine_->AwaitsLaunch());
  ASSERT_EQ(engine_->Acquire({}), CUDA_SUCCESS);
  engine_->Release({});
  EXPECT_FALSE(engine_->AwaitsLaunch());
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

// Stands in for a kernel that writes the block's first byte just before or after a given copy.
class WriteDuringEarlyCopyTest : public PinnedEngineTest,
                                 public testing::WithParamInterface<std::tuple<int, bool>> {
 protected:
  static constexpr unsigned char kOld = 1;
  static constexpr unsigned char kNew = 2;

  void SetUp() override {
    PinnedEngineTest::SetUp();
    real_copy = std::exchange(const_cast<Driver&>(Cuda()).MemcpyAsync, CopyAndWrite);
  }
  void TearDown() override {
    engine_.reset();
    const_cast<Driver&>(Cuda()).MemcpyAsync = real_copy;
  }

  static CUresult CopyAndWrite(CUdeviceptr to, CUdeviceptr from, std::size_t size,
                               CUstream stream) {
    if (moments_left-- == 0) Cuda().MemsetD8Async(victim, kNew, 1, stream);
    const CUresult result = real_copy(to, from, size, stream);
    if (moments_left-- == 0) Cuda().MemsetD8Async(victim, kNew, 1, stream);
    return result;
  }

  void Launch(std::span<const Access> accesses, auto body) {
    const Work work{.tick = now_++, .accesses = accesses};
    ASSERT_EQ(engine_->Acquire(work), CUDA_SUCCESS);
    body();
    engine_->Release(work);
    ASSERT_EQ(Cuda().StreamSynchronize(nullptr), CUDA_SUCCESS);
  }
  void MoveAndAwait(Move::Kind kind, const Region& region, auto count) {
    const std::uint64_t before = count();
    engine_->Direct({.hints = {{kind, region.span(), kNever}}});
    const absl::Time deadline = absl::Now() + absl::Seconds(30);
    while (count() == before && absl::Now() < deadline) {
      Launch({}, [] {});
      absl::SleepFor(absl::Milliseconds(1));
    }
    ASSERT_GT(count(), before);
  }

  static inline decltype(Driver::MemcpyAsync) real_copy = nullptr;
  static inline std::atomic<int> moments_left = -1;
  static inline CUdeviceptr victim = 0;

 private:
  Tick now_ = 0;
};
INSTANTIATE_TEST_SUITE_P(Moments, WriteDuringEarlyCopyTest,
                         testing::Combine(testing::Range(0, 5), testing::Bool()));

TEST_P(WriteDuringEarlyCopyTest, TheLastValueSurvivesEviction) {
  const auto [moment, changes_back] = GetParam();
  const Counters& counters = ProcessCounters();
  const auto departed = [&] { return counters.bytes_to_host + counters.bytes_found_clean; };
  Start(MiB(64));
  const Region region = AllocateBlock();
  const std::array accesses{Access{region.span(), region.range()}};
  const auto fill = [&](unsigned char value) {
    Launch(accesses, [&] { Cuda().MemsetD8Async(region.address, value, kBlock, nullptr); });
  };
  victim = region.address;
  engine_->AnticipatePressure();
  engine_->Direct({.new_plan = true, .placed = {{region.span(), Placement::kStreamed}}});
  // Only data that has been seen to change is copied early.
  for (const unsigned char value : {7, 8}) {
    fill(value);
    MoveAndAwait(Move::Kind::kEvict, region, departed);
  }
  fill(kOld);

  moments_left = moment;
  MoveAndAwait(Move::Kind::kCopy, region, departed);
  ASSERT_LT(moments_left, 0);
  ASSERT_GT(counters.bytes_copied_early, 0);
  if (changes_back) fill(kOld);
  MoveAndAwait(Move::Kind::kEvict, region, departed);

  unsigned char found = 0;
  Launch(accesses, [&] { Cuda().MemcpyDtoH(&found, region.address, 1); });
  EXPECT_EQ(found, changes_back ? kOld : kNew);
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
