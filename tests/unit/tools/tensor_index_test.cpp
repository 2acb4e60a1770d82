#include "tools/analysis/tensor_index.h"

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <vector>

namespace forefetch {
namespace {

using Match = TensorIndex::Match;

constexpr tracer::AllocationId kId = 3;
constexpr std::uint64_t kBytes = 96;

// What each byte holds at one time: a tensor's position in the order made, or -1.
struct Model {
  using Owners = std::array<int, kBytes>;

  Model() {
    live.fill(-1);
    latest.fill(-1);
  }

  void Add(int tensor, std::uint64_t offset, std::uint64_t size) {
    for (std::uint64_t i = offset; i < offset + size; ++i) {
      const int old = latest.at(i);
      std::ranges::replace(live, old, -1);
      std::ranges::replace(latest, old, -1);
      live.at(i) = latest.at(i) = tensor;
    }
  }
  bool Starts(std::uint64_t offset) const {
    return live.at(offset) >= 0 && (offset == 0 || live.at(offset - 1) != live.at(offset));
  }
  std::uint64_t SizeAt(std::uint64_t offset) const {
    return static_cast<std::uint64_t>(std::ranges::count(live, live.at(offset)));
  }

  Owners live{};
  Owners latest{};
};

std::vector<Model> MakeHistory(TensorIndex& index, std::mt19937_64& random) {
  std::vector<Model> history;
  Model model;
  int made = 0;
  for (std::uint64_t time = 0; time < 1000; ++time) {
    const std::uint64_t offset = random() % kBytes;
    const std::uint64_t longest = std::min(kBytes - offset, random() % 9 == 0 ? kBytes : 6);
    const std::uint64_t size = 1 + (random() % longest);
    if (random() % 2 == 0) {
      index.Remove(tracer::TensorFree{time, kId, offset});
      if (model.Starts(offset)) std::ranges::replace(model.live, +model.live.at(offset), -1);
    } else {
      const bool fresh = !model.Starts(offset) || model.SizeAt(offset) != size;
      EXPECT_EQ(index.Add({time, kId, offset, size}), fresh);
      if (fresh) {
        index.lives().back().number = static_cast<std::uint64_t>(made);
        model.Add(made++, offset, size);
      }
    }
    history.push_back(model);
  }
  return history;
}

int NumberOf(const TensorIndex::Life* life) {
  return life == nullptr ? -1 : static_cast<int>(life->number);
}

TEST(TensorIndexTest, AgreesWithAModelOfEveryByteAtEveryTime) {
  std::mt19937_64 random(4);  // NOLINT(cert-*): seeded, to be repeatable.
  TensorIndex index;
  const std::vector<Model> history = MakeHistory(index, random);
  ASSERT_GT(index.lives().size(), 400);
  for (int round = 0; round < 5000; ++round) {
    const std::uint64_t time = random() % history.size();
    const std::uint64_t offset = random() % kBytes;
    const std::uint64_t bytes = 1 + (random() % (kBytes - offset));
    const Match match = round % 2 == 0 ? Match::kLive : Match::kLiveOrFreed;
    const Model::Owners& owners = match == Match::kLive ? history[time].live : history[time].latest;
    ASSERT_EQ(NumberOf(index.Find({kId, offset}, time, match)), owners.at(offset));

    std::vector<int> found;
    index.ForEachPart({kId, offset}, bytes, time, match, [&](const TensorIndex::Part& part) {
      EXPECT_EQ(part.place.offset, offset + found.size());
      found.insert(found.end(), part.bytes, NumberOf(part.tensor));
    });
    ASSERT_EQ(found, std::vector<int>(owners.data() + offset, owners.data() + offset + bytes));
  }
}

TEST(TensorIndexTest, FreeingAnAllocationEndsItsTensors) {
  TensorIndex index;
  index.Add({1, kId, 0, 10});
  index.Remove(tracer::Free{5, kId});
  EXPECT_EQ(index.Find({kId, 9}, 4), &index.lives().front());
  EXPECT_EQ(index.Find({kId, 9}, 5), nullptr);
}

TEST(TensorIndexTest, ATensorThatIsNotKeptStillEndsWhatItOverlaps) {
  TensorIndex index;
  index.Add({1, kId, 0, 10});
  index.Add({1, kId, 10, 10});
  EXPECT_TRUE(index.Add({5, kId, 5, 5}, /*keep=*/false));
  EXPECT_EQ(index.lives().size(), 2);
  EXPECT_EQ(index.Find({kId, 0}, 5), nullptr);
  EXPECT_EQ(index.Find({kId, 10}, 5), &index.lives().back());
}

}  // namespace
}  // namespace forefetch
