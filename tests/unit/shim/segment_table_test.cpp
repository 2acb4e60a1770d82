// Drives the segment table with random calls, beside a model that keeps no totals and no queues.
#include "shim/engines/pinned/segments/segment_table.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <random>

#include "tests/unit/shim/simgpu_fixture.h"

namespace forefetch::pinned {
namespace {

constexpr Bytes kSegment = MiB(4);
constexpr CUdeviceptr kBase = GiB(1024);
constexpr Bytes kRegionStride = 8 * kSegment;
constexpr std::size_t kRegions = 3;

// What a reader of the rules would note of one segment. Times count the test's steps.
struct Model {
  bool kept() const { return !keepers.empty() || let_go_at; }
  bool dead() const { return freed_at && !kept(); }
  bool streamable() const { return !bulky && !grounded && !kept(); }
  bool mapped() const { return state == State::kResident || state == State::kFar; }

  Range range;
  bool bulky = false;
  bool grounded = false;
  State state = State::kEmpty;
  int pins = 0;
  std::vector<Keeper> keepers;
  std::optional<int> freed_at;
  std::optional<int> let_go_at;
  bool evicting = false;
  std::optional<Tick> due;
};

Contents ContentsFor(State state, Bytes size) {
  const auto chunks = [&](bool on_host) { return Backing{{1, 0, size, on_host}}; };
  if (state == State::kEmpty) return {};
  if (state == State::kAway) return {.copy = chunks(true)};
  return {.backing = chunks(state == State::kFar), .mapped = true};
}

class SegmentTableTest : public SimgpuTest, public testing::WithParamInterface<int> {
 protected:
  void TearDown() override {
    const absl::MutexLock lock(&table_.mutex);
    while (!launches_.empty()) EndLaunch();
    for (std::size_t slot = 0; slot < kRegions; ++slot) Free(slot);
    EXPECT_EQ(table_.totals(), SegmentTable::Totals());
  }

  std::uint64_t Below(std::uint64_t limit) { return random_() % limit; }

  // Any bytes of any region. Now and then the region's id is one that has been freed.
  Span AnySpan() {
    const Region& region = regions_.at(Below(kRegions));
    const Bytes unit = Below(2) == 0 ? kSegment : KiB(512);
    const Bytes offset = RoundDown(Below(region.size()), unit);
    const Bytes size = std::min(unit * (1 + Below(3)), region.size() - offset);
    return {Below(20) == 0 ? next_id_ : region.id, {region.address + offset, size}};
  }

  std::vector<Model*> Within(Span span) {
    std::vector<Model*> found;
    if (std::ranges::find(regions_, span.region, &Region::id) == regions_.end()) return found;
    for (auto& [address, model] : models_) {
      if (model.range.Overlap(span.range) > 0) found.push_back(&model);
    }
    return found;
  }

  Model& AnyModel() {
    return std::next(models_.begin(), static_cast<std::ptrdiff_t>(Below(models_.size())))->second;
  }

  const Segment& Of(const Model& model) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    return *table_.At(model.range.address);
  }

  void MoveTo(Model& model, State state) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    const SegmentTable::Claim claim(table_, Of(model));
    EXPECT_EQ(claim.segment().state, State::kMoving);
    claim.contents() = ContentsFor(state, model.range.size);
    model.state = state;
  }

  void Free(std::size_t slot) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    for (Model* model : Within(regions_.at(slot).span())) {
      MoveTo(*model, State::kEmpty);
      table_.Remove(Of(*model));
      models_.erase(CUdeviceptr{model->range.address});
    }
  }

  // The new region lies where the old one did.
  void Replace(std::size_t slot) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    Free(slot);
    const Bytes size = kGranule * (1 + Below(9));
    const bool bulky = Below(8) == 0;
    Region& region = regions_.at(slot);
    region = {next_id_++, {size}, kBase + (slot * kRegionStride)};
    table_.Add(region, nullptr, kSegment, bulky);
    for (Bytes offset = 0; offset < size; offset += kSegment) {
      const Range range{region.address + offset, std::min(kSegment, size - offset)};
      models_[range.address] = {.range = range, .bulky = bulky};
    }
  }

  void Report(Span span) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    const bool bulky = Below(10) == 0;
    table_.Revive(span, bulky);
    for (Model* model : Within(span)) {
      if (model->dead() || span.range.Covers(model->range)) model->bulky = false;
      model->bulky |= bulky;
      model->freed_at.reset();
    }
  }

  void Abandon(Span span) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    table_.Abandon(span);
    for (Model* model : Within(span)) {
      model->freed_at = now_;
      model->bulky = false;
    }
  }

  void Spare(Span span) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    table_.Spare(span);
    for (Model* model : Within(span)) {
      if (model->state != State::kEmpty) model->freed_at.reset();
    }
  }

  void KeepOrLetGo(Model& model) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    const Span span{Of(model).place.allocation, model.range};
    if (model.keepers.empty() ? Below(4) != 0 : Below(4) == 0) return;
    if (model.keepers.empty() || Below(4) == 0) {
      model.keepers.push_back(Below(2) == 0 ? Keeper::kThisContext : Keeper::kAnotherContext);
      table_.Keep(span, model.keepers.back());
      return;
    }
    table_.LetGo(span, model.keepers.back());
    model.keepers.pop_back();
    model.let_go_at = now_;
  }

  // Other calls come between the two halves of a wait, and the wait says nothing of them.
  void Wait() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    if (!wait_) {
      wait_ = {table_.horizon().Begin(), now_};
      return;
    }
    table_.horizon().Pass(wait_->first);
    table_.ExpireLeases();
    ended_before_ = wait_->second;
    wait_.reset();
    for (auto& [address, model] : models_) {
      if (model.let_go_at < ended_before_) model.let_go_at.reset();
    }
  }

  // Unless the driver has no memory for one of its segments, which undoes the lease.
  void BeginLaunch(Span span) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    table_.BeginLaunch(now_);
    SegmentTable::Lease lease(table_);
    lease.Reserve(span, now_ + static_cast<Tick>(Below(50)));
    const CUresult result = lease.Pin([&](const Segment& segment) {
      table_.mutex.AssertHeld();
      if (segment.mapped()) return CUDA_SUCCESS;
      if (Below(10) == 0) return CUDA_ERROR_OUT_OF_MEMORY;
      MoveTo(models_.at(segment.range.address), Below(4) == 0 ? State::kFar : State::kResident);
      return CUDA_SUCCESS;
    });
    for (Model* model : Within(span)) {
      model->freed_at.reset();
      model->evicting = false;
      model->pins += result == CUDA_SUCCESS ? 1 : 0;
    }
    if (result != CUDA_SUCCESS) return;
    lease.HandOver();
    launches_.push_back(span);
  }

  void EndLaunch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    const Access access{launches_.front(), launches_.front().range};
    launches_.erase(launches_.begin());
    table_.EndLaunch({.accesses = {&access, 1}});
    for (Model* model : Within(access.span)) {
      --model->pins;
      model->freed_at.reset();
    }
  }

  void Request(Model& model) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    if (Below(2) == 0) {
      table_.RequestEviction(Of(model));
      model.evicting = true;
    } else {
      model.due = static_cast<Tick>(Below(8));
      table_.RequestFetch(Of(model), *model.due);
    }
  }

  // As the evictor does. With no grace, every unused segment may leave at once.
  void Evict() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    table_.FenceEvictions();
    Bytes leaving = 0;
    for (auto& [address, model] : models_) {
      if (model.pins > 0 || !std::exchange(model.evicting, false)) continue;
      if (model.state == State::kResident) leaving += model.range.size;
    }
    EXPECT_EQ(table_.Freeing(), leaving);
    while (!table_.evictions().empty() && table_.evictions().front()->state != State::kMoving) {
      const Segment* next = table_.evictions().front();
      table_.CancelEviction(*next);
      MoveTo(models_.at(next->range.address), State::kAway);
      ++evictions_;
    }
  }

  // As the fetcher does: the earliest due, skipping what is mapped and waiting for what must leave.
  void Fetch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    std::multimap<Tick, Model*> queue;
    for (auto& [address, model] : models_) {
      if (model.due) queue.emplace(*model.due, &model);
    }
    const Segment* next = table_.NextFetch();
    for (const auto& [due, model] : queue) {
      if (model->evicting) break;
      model->due.reset();
      if (model->mapped()) continue;
      ASSERT_EQ(next, &Of(*model));
      table_.CancelFetch(*next);
      MoveTo(*model, State::kResident);
      ++fetches_;
      return;
    }
    EXPECT_EQ(next, nullptr);
  }

  void Step() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    ++now_;
    Model& model = AnyModel();
    const std::uint64_t roll = Below(100);
    if (roll < 12) {
      Report(AnySpan());
    } else if (roll < 27) {
      Abandon(AnySpan());
    } else if (roll < 30) {
      Spare(AnySpan());
    } else if (roll < 38) {
      KeepOrLetGo(model);
    } else if (roll < 48) {
      Wait();
    } else if (roll < 56) {
      BeginLaunch(AnySpan());
    } else if (roll < 70) {
      if (!launches_.empty()) EndLaunch();
    } else if (roll < 82) {
      Request(model);
    } else if (roll < 86) {
      Evict();
    } else if (roll < 91) {
      Fetch();
    } else if (roll < 96) {
      constexpr std::array kStates{State::kEmpty, State::kResident, State::kFar, State::kAway};
      if (model.pins == 0) MoveTo(model, kStates.at(Below(kStates.size())));
    } else if (roll < 97) {
      table_.Ground(Of(model));
      model.grounded = true;
    } else if (launches_.empty()) {
      Replace(Below(kRegions));
    }
    for (auto& [address, each] : models_) {
      if (each.streamable()) continue;
      each.evicting = false;
      each.due.reset();
    }
  }

  void Compare(const Model& model) ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    const Segment& segment = Of(model);
    const bool unneeded = model.dead() && model.pins == 0;
    const bool may_discard = unneeded && (model.state == State::kAway ||
                                          (model.mapped() && model.freed_at < ended_before_));
    discards_ += may_discard ? 1 : 0;
    EXPECT_EQ(table_.MayDiscard(segment), may_discard);
    EXPECT_EQ(std::tuple(segment.state, segment.pins, segment.waiters, segment.streamable()),
              std::tuple(model.state, model.pins, 0, model.streamable()));
    EXPECT_EQ(std::tuple(segment.evicting, segment.fetch_due),
              std::tuple(model.evicting, model.due));
    EXPECT_EQ(table_.unbacked().contains(model.range.address),
              model.state == State::kEmpty && !model.dead());
  }

  SegmentTable::Totals Sum() const {
    SegmentTable::Totals sum;
    for (const auto& [address, model] : models_) {
      const auto size_if = [size = model.range.size](bool holds) { return holds ? size : 0; };
      const bool resident = model.state == State::kResident;
      sum.all += model.range.size;
      sum.live += size_if(!model.dead());
      sum.stranded += size_if(!model.dead() && !resident);
      sum.far += size_if(model.state == State::kFar);
      sum.unstreamable += size_if(!model.streamable());
      sum.movable += size_if(model.streamable() && !model.dead());
      sum.fixed += size_if(!model.streamable() && resident);
      sum.expiring += size_if(model.let_go_at.has_value());
    }
    return sum;
  }

  void CheckVictim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex) {
    const auto idle = [](const auto& entry) {
      return entry.second.state == State::kResident && entry.second.pins == 0;
    };
    const Segment* victim = table_.Victim([](const Segment& s) { return s.streamable(); }, false);
    bool any = false;
    bool any_dead = false;
    for (const auto& entry : models_) {
      if (!idle(entry) || !entry.second.streamable()) continue;
      any = true;
      any_dead |= entry.second.dead();
    }
    ASSERT_EQ(victim != nullptr, any);
    if (victim == nullptr) return;
    const auto chosen = *models_.find(victim->range.address);
    EXPECT_TRUE(idle(chosen));
    EXPECT_EQ(chosen.second.dead(), any_dead);
  }

  std::mt19937_64 random_{static_cast<std::uint64_t>(GetParam())};
  SegmentTable table_{0};
  std::map<CUdeviceptr, Model> models_;
  std::array<Region, kRegions> regions_;
  tracer::AllocationId next_id_ = 0;
  std::vector<Span> launches_;
  std::optional<std::pair<Horizon::Stamp, int>> wait_;
  int now_ = 0;
  int ended_before_ = 0;  // Work issued before this step has ended.
  int discards_ = 0;
  int evictions_ = 0;
  int fetches_ = 0;
};

TEST(VictimTest, HasComeBackForAWhileOnceItIsUsedAgain) {
  SegmentTable table(0);
  const absl::MutexLock lock(&table.mutex);
  const Region region{1, {kSegment}, kBase};
  const Segment& segment = *table.Add(region, nullptr, kSegment, false).front();
  table.BeginLaunch(10);
  table.NoteDisplaced(segment);
  table.BeginLaunch(20);
  EXPECT_FALSE(table.CameBack(segment));
  SegmentTable::Lease(table).Reserve(region.span(), kNever);
  EXPECT_TRUE(table.CameBack(segment));
  table.BeginLaunch(1000);
  EXPECT_FALSE(table.CameBack(segment));
}

using GraceTest = SimgpuTest;

TEST_F(GraceTest, AStreamThatHasGoneQuietHoldsASegmentOnlyForAWhile) {
  SegmentTable table(3);
  const absl::MutexLock lock(&table.mutex);
  const Region region{1, {kSegment}, kBase};
  const Segment& segment = *table.Add(region, nullptr, kSegment, false).front();
  const Access access{region.span(), region.range()};
  const Stream loader;
  const Stream runner;
  const auto launch = [&](Tick tick, const Stream& stream, bool names_it) {
    table.mutex.AssertHeld();
    table.BeginLaunch(tick);
    SegmentTable::Lease lease(table);
    if (names_it) lease.Reserve(access.span, kNever);
    ASSERT_EQ(lease.Pin([](const Segment&) { return CUDA_SUCCESS; }), CUDA_SUCCESS);
    lease.HandOver();
    table.EndLaunch(
        {.tick = tick, .stream = stream.get(), .accesses = {&access, names_it ? 1U : 0U}});
  };
  launch(0, loader, true);
  for (Tick tick = 1; tick < 200; ++tick) {
    launch(tick, runner, tick % 10 == 0);
    EXPECT_EQ(table.PastGrace(segment), tick >= 64 && tick % 10 >= 3) << tick;
  }
}

TEST_P(SegmentTableTest, AgreesWithASimpleModel) {
  const absl::MutexLock lock(&table_.mutex);
  table_.StartStreaming();
  for (std::size_t slot = 0; slot < kRegions; ++slot) Replace(slot);
  while (now_ < 3000 && !HasFailure()) {
    SCOPED_TRACE(now_);
    Step();
    for (const auto& [address, model] : models_) Compare(model);
    EXPECT_EQ(table_.totals(), Sum());
    EXPECT_TRUE(table_.Consistent());
    CheckVictim();
  }
  EXPECT_GT(std::min({discards_, evictions_, fetches_}), 0);
}

INSTANTIATE_TEST_SUITE_P(Seeds, SegmentTableTest, testing::Range(0, 12));

}  // namespace
}  // namespace forefetch::pinned
