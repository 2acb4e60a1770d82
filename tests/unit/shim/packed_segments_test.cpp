// Drives the pinned engine with forms and moves that no policy would choose, beside a plain copy of
// every block.
#include <gtest/gtest.h>

#include <random>

#include "absl/time/clock.h"
#include "base/counters.h"
#include "shim/engines/pinned/pinned_engine.h"
#include "tests/simgpu/codec/weights.h"
#include "tests/unit/shim/simgpu_fixture.h"

namespace forefetch::pinned {
namespace {

constexpr Bytes kBudget = MiB(72);
constexpr Bytes kHostBudget = MiB(160);
constexpr std::size_t kBlocks = 11;
constexpr std::size_t kPeekWords = 1 << 12;

class PackedSegmentsTest : public SimgpuTest, public testing::WithParamInterface<int> {
 protected:
  struct Block {
    Region region;
    std::vector<std::uint64_t> words;
  };

  void SetUp() override {
    SimgpuTest::SetUp();
    const EngineSetup setup{
        context_,
        0,
        GiB(1),
        kBudget,
        kPinnedTraits.granularity.Under(GiB(1)),
        [](auto /*visit*/) { return true; },
        [this] { return std::optional(std::vector{Event::RecordAll(context_)}); }};
    engine_ = std::make_unique<PinnedEngine>(setup, ledger_, Options());
    engine_->NoteLaunchesSeen();
  }

  std::size_t Draw(std::size_t bound) { return random_() % bound; }

  // Stands for a kernel that names the block.
  void Launch(const Block* block, absl::FunctionRef<void()> kernel = [] {}) {
    const Access access = block ? Access{block->region.span(), block->region.range()} : Access();
    const Work work{
        .tick = tick_++, .kernel = KernelKey{1}, .accesses = {&access, block ? 1U : 0U}};
    ASSERT_EQ(engine_->Acquire(work), CUDA_SUCCESS);
    kernel();
    engine_->Release(work);
  }

  void Write(Block& block, std::size_t first, std::size_t count) {
    const auto dtype = static_cast<simgpu::Dtype>(Draw(2) == 0 ? Draw(4) : 0);
    const std::span words = std::span(block.words).subspan(first, count);
    const std::size_t period = std::min<std::size_t>(count, 4099);
    simgpu::FillWithWeights(words.first(period), dtype, random_());
    for (std::size_t at = period; at < count; at += period)
      std::ranges::copy(words.first(std::min(period, count - at)), &words[at]);
    Launch(&block, [&] {
      EXPECT_EQ(Cuda().MemcpyHtoD(block.region.address + (8 * first), words.data(), 8 * count),
                CUDA_SUCCESS);
    });
  }

  void Check(const Block& block, std::size_t first, std::size_t count) {
    std::vector<std::uint64_t> found(count);
    Launch(&block, [&] {
      EXPECT_EQ(Cuda().MemcpyDtoH(found.data(), block.region.address + (8 * first), 8 * count),
                CUDA_SUCCESS);
    });
    EXPECT_EQ(std::memcmp(found.data(), &block.words[first], 8 * count), 0) << "at " << tick_;
  }

  void Make(Block& block) {
    block.region = {next_id_++, {MiB(8 + (2 * Draw(3)))}};
    ASSERT_EQ(engine_->Allocate(block.region, false), CUDA_SUCCESS);
    block.words.resize(block.region.size() / 8);
    Write(block, 0, block.words.size());
  }

  void Replan() {
    Directions directions{.new_plan = true};
    for (const Block& block : blocks_) {
      if (Draw(12) == 0) continue;
      const auto placement = Draw(6) == 0 ? static_cast<Placement>(Draw(3)) : Placement::kStreamed;
      directions.placed.push_back({block.region.span(), placement, static_cast<Form>(Draw(5) % 3)});
    }
    engine_->Direct(directions);
  }

  void Hint(Move::Kind kind, const Block& block) {
    engine_->Direct(
        {.hints = {{kind, block.region.span(), tick_ + 1 + static_cast<Tick>(Draw(40))}}});
  }

  void Surprise(Block& block) {
    switch (Draw(9)) {
      case 0:
        return Replan();
      case 1:
        return Write(block, Draw(block.words.size()), 1);
      case 2:
        return Write(block, 0, block.words.size() / (1 + Draw(3)));
      case 3:
        engine_->Free(block.region);
        return Make(block);
      case 4:
        ASSERT_EQ(engine_->Keep(block.region.span(), Keeper::kThisContext), CUDA_SUCCESS);
        return engine_->LetGo(block.region.span(), Keeper::kThisContext);
      case 5:
        engine_->SetCapturing(true);
        Launch(&block);
        return engine_->SetCapturing(false);
      case 6:
        engine_->CountForeign(MiB(24));
        Launch(&block);
        return engine_->CountForeign(-static_cast<std::int64_t>(MiB(24)));
      case 7:
        engine_->Abandon(block.region.span());
        for (std::size_t i = Draw(8); i > 0; --i) Launch(nullptr);
        engine_->Revive(block.region.span());
        return Write(block, 0, block.words.size());
      default:
        return Hint(static_cast<Move::Kind>(Draw(4)), block);
    }
  }

  HostLedger ledger_{kHostBudget};
  std::unique_ptr<PinnedEngine> engine_;
  std::vector<Block> blocks_{kBlocks};
  std::mt19937_64 random_{static_cast<std::uint64_t>(GetParam())};
  tracer::AllocationId next_id_ = 0;
  Tick tick_ = 0;
};

TEST_P(PackedSegmentsTest, EveryByteSurvivesAnyOrderOfMoves) {
  const Counters& counters = ProcessCounters();
  const Bytes unpacked_before = counters.bytes_unpacked;
  for (Block& block : blocks_) Make(block);
  Replan();
  bool on_card = false;
  bool on_host = false;
  for (int visit = 0; visit < 2000 && (visit < 150 || !on_card || !on_host); ++visit) {
    Block& block = blocks_[Draw(8) == 0 ? Draw(kBlocks) : visit % kBlocks];
    Hint(Move::Kind::kBring, blocks_[(visit + 1) % kBlocks]);
    Check(block, Draw(block.words.size() - kPeekWords), kPeekWords);
    Hint(Move::Kind::kEvict, block);
    for (std::size_t i = Draw(6); i > 0; --i) Launch(nullptr);
    if (Draw(5) == 0) Surprise(blocks_[Draw(kBlocks)]);
    on_card |= counters.packed_device_bytes > 0;
    on_host |= counters.packed_host_bytes > 0;
    ASSERT_LE(counters.device_bytes, kBudget);
  }
  EXPECT_TRUE(on_card && on_host);
  for (const Block& block : blocks_) Check(block, 0, block.words.size());
  EXPECT_GT(counters.bytes_unpacked, unpacked_before);

  engine_.reset();
  EXPECT_EQ(ledger_.left(), kHostBudget);
  EXPECT_EQ(counters.packed_bytes + counters.packed_device_bytes + counters.packed_host_bytes, 0);
}

// TEST_SEEDS=N tries that many.
int Seeds() {
  const char* text = std::getenv("TEST_SEEDS");
  return text != nullptr ? std::atoi(text) : 3;
}

INSTANTIATE_TEST_SUITE_P(Seeds, PackedSegmentsTest, testing::Range(0, Seeds()));

}  // namespace
}  // namespace forefetch::pinned
