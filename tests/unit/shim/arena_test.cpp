#include "shim/memory/arena.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <vector>

namespace forefetch {
namespace {

constexpr std::uint64_t kBase = GiB(4);

TEST(Arena, TakesTheSmallestRangeThatFits) {
  Arena arena;
  arena.AddBlock({kBase, 1000});
  arena.AddBlock({2 * kBase, 100});
  EXPECT_EQ(arena.Allocate(60), 2 * kBase);
  EXPECT_EQ(arena.Allocate(60), kBase);
  EXPECT_EQ(arena.Allocate(40), (2 * kBase) + 60);
  EXPECT_EQ(arena.Allocate(941), std::nullopt);
  EXPECT_FALSE(arena.AllocateAt({kBase + 61, 1}));
  EXPECT_FALSE(arena.AllocateAt({kBase + 60, 941}));
  EXPECT_TRUE(arena.AllocateAt({kBase + 60, 940}));
}

TEST(Arena, NeverJoinsAdjacentBlocks) {
  Arena arena;
  for (const std::uint64_t offset : {0, 100, 200}) {
    arena.AddBlock({kBase + offset, 100});
    ASSERT_EQ(arena.Allocate(100), kBase + offset);
  }
  for (const std::uint64_t offset : {0, 200, 100}) arena.Free({kBase + offset, 100});
  EXPECT_EQ(arena.Allocate(101), std::nullopt);
  EXPECT_TRUE(arena.Contains(kBase + 299));
  EXPECT_FALSE(arena.Contains(kBase + 300));
  EXPECT_FALSE(arena.Contains(kBase - 1));
}

TEST(Arena, KeepsOneSpareBlockOfTheUsualSize) {
  Arena arena;
  arena.AddBlock({kBase, 100});
  arena.AddBlock({2 * kBase, 100});
  EXPECT_TRUE(arena.TakeSpareBlock(100));
  EXPECT_FALSE(arena.TakeSpareBlock(100));
  EXPECT_TRUE(arena.TakeSpareBlock(99));
  EXPECT_EQ(arena.reserved(), 0);
}

// Uses an arena as the managed pool does, and checks that no two ranges overlap.
class Pool {
 public:
  static constexpr Bytes kBlock = GiB(1);

  Range Allocate(Bytes size) {
    std::optional<std::uint64_t> address = arena_.Allocate(size);
    if (!address) {
      arena_.AddBlock({next_block_ += kBlock, kBlock});
      address = arena_.Allocate(size);
    }
    const Range range{address.value_or(0), size};
    const auto above = ends_.upper_bound(range.address);
    sound_ &= address && (above == ends_.end() || above->second >= range.end());
    ends_[range.end()] = range.address;
    return range;
  }

  void Free(Range range) {
    ends_.erase(range.end());
    arena_.Free(range);
    while (arena_.TakeSpareBlock(kBlock)) {
    }
  }

  Arena& arena() { return arena_; }
  bool sound() const { return sound_; }

 private:
  Arena arena_;
  std::uint64_t next_block_ = kBase;
  std::map<std::uint64_t, std::uint64_t> ends_;  // To starts.
  bool sound_ = true;
};

TEST(Arena, LevelsOffOverAMillionMixedOperations) {
  constexpr int kOperations = 1'000'000;
  constexpr Bytes kBudget = GiB(16);
  std::mt19937_64 random(11);  // NOLINT(cert-msc*)
  Pool pool;
  std::vector<Range> live;
  Bytes in_use = 0;
  Bytes early_peak = 0;
  Bytes peak = 0;
  for (int i = 0; i < kOperations; ++i) {
    const Bytes size = MiB(2) * (1 + (random() % (Bytes{1} << (random() % 8))));
    if (in_use + size <= kBudget && (live.empty() || random() % 100 < 55)) {
      live.push_back(pool.Allocate(size));
      in_use += size;
    } else {
      std::swap(live[random() % live.size()], live.back());
      pool.Free(live.back());
      in_use -= live.back().size;
      live.pop_back();
    }
    peak = std::max(peak, pool.arena().reserved());
    if (i == kOperations / 4) early_peak = peak;
  }
  EXPECT_TRUE(pool.sound());
  EXPECT_LE(peak, early_peak + Pool::kBlock);
  EXPECT_LE(peak, kBudget + (kBudget / 2));

  for (const Range range : live) pool.Free(range);
  EXPECT_EQ(pool.arena().reserved(), Pool::kBlock);
  EXPECT_TRUE(pool.arena().Allocate(Pool::kBlock));
}

}  // namespace
}  // namespace forefetch
