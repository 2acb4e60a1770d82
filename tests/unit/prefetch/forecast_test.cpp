// The parts from which the improviser is made.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <string>

#include "prefetch/learn/habits.h"
#include "prefetch/learn/trail.h"
#include "prefetch/plan/spread.h"

namespace forefetch {
namespace {

using testing::StartsWith;

// Units are letters, and all of one size.
class TrailTest : public testing::Test {
 protected:
  static constexpr Bytes kSize = MiB(4);

  void Load(std::string_view units) {
    for (const char unit : units) trail_.Append(static_cast<UnitId>(unit), kSize, now_, true);
  }
  // Returns those that were not expected.
  std::string Visit(std::string_view units) {
    std::string surprises;
    for (const char letter : units) {
      const auto unit = static_cast<UnitId>(letter);
      if (!trail_.Advance(unit, kSize)) {
        surprises += letter;
        trail_.Jump(unit);
      }
      trail_.Append(unit, kSize, ++now_, false);
    }
    return surprises;
  }
  std::string Forecast() const {
    std::string units;
    for (Trail::Index index = trail_.next(); index < trail_.now().index; ++index)
      units += static_cast<char>(trail_[index].unit);
    return units;
  }
  Bytes Interval(char unit) const { return trail_.Interval(static_cast<UnitId>(unit)); }

 private:
  Trail trail_;
  Tick now_ = 0;
};

TEST_F(TrailTest, TheFirstPassIsExpectedInTheOrderOfLoading) {
  Load("abcdefghij");
  EXPECT_EQ(Forecast(), "");
  EXPECT_EQ(Visit("a"), "a");
  EXPECT_EQ(Forecast(), "bcdefghija");
  EXPECT_EQ(Visit("bcdefghijabcdefghij"), "");
}

TEST_F(TrailTest, NeighboursOutOfOrderAreNoSurprise) {
  Load("abcdefghij");
  EXPECT_EQ(Visit("acbdfeghij"), "a");
  EXPECT_THAT(Forecast(), StartsWith("acbdfe"));
}

TEST_F(TrailTest, AUnitThatTwoModelsShareLeadsOnToTheOneThatLedToIt) {
  Load("abcdefghXijklmnopqrstuvwxyz");
  Visit("abcdefghXijklm");
  Visit("nopqrstuXvwxyz");
  Visit("abcdefghX");
  EXPECT_THAT(Forecast(), StartsWith("ijklm"));
}

TEST_F(TrailTest, OneLongPauseDoesNotMakeAUnitRare) {
  Load("abcdefghijklmnop");
  Visit("abcdeabcdeabcdefghijklmnopabcde");
  EXPECT_EQ(Interval('a'), 5 * kSize);
  EXPECT_EQ(Interval('f'), 16 * kSize);
}

TEST(StayTest, AVisitIsExpectedToLastAsLongAsTheOneBefore) {
  Stay stay({0, 0}, 0);
  stay.Begin({1, 1}, 10);
  for (Tick now = 12; now <= 40; now += 2) stay.Continue({2, 2}, now);
  stay.Begin({9, 9}, 110);
  EXPECT_TRUE(stay.Lasts({20, 20}, 140));
  EXPECT_FALSE(stay.Lasts({20, 20}, 141));
}

std::vector<Candidate> RandomCandidates(std::mt19937& random) {
  std::vector<Candidate> candidates(200);
  for (Candidate& candidate : candidates)
    candidate.size = candidate.weight = MiB(1 + (random() % 8));
  return candidates;
}

Bytes Chosen(std::span<const Candidate> candidates) {
  Bytes bytes = 0;
  for (const Candidate& candidate : candidates) bytes += candidate.chosen ? candidate.size : 0;
  return bytes;
}

class SpreadTest : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Seeds, SpreadTest, testing::Range(0, 8));

TEST_P(SpreadTest, TakesWhatIsWantedEvenlyAndThenChangesLittle) {
  std::mt19937 random(GetParam());
  std::vector<Candidate> candidates = RandomCandidates(random);
  const Bytes wanted = MiB(100 + (random() % 400));
  Spread(candidates, wanted, MiB(32));
  EXPECT_GE(Chosen(candidates), wanted);
  EXPECT_LT(Chosen(candidates), wanted + MiB(8));
  for (std::size_t first = 0; first < candidates.size(); first += 50) {
    EXPECT_NEAR(Chosen(std::span(candidates).subspan(first, 50)), wanted / 4.0, MiB(32));
  }

  const std::vector<Candidate> before = candidates;
  Spread(candidates, wanted + MiB(16), MiB(32));
  Bytes changed = 0;
  for (std::size_t i = 0; i < candidates.size(); ++i)
    changed += before[i].chosen != candidates[i].chosen ? candidates[i].size : 0;
  EXPECT_GE(Chosen(candidates), wanted + MiB(16));
  // The last unit may overshoot, and another then make up for that.
  EXPECT_LE(changed, MiB(16 + 8 + 8));
}

TEST_P(SpreadTest, LeavesTheFixedAndTheMostReluctantWhileOthersSuffice) {
  std::mt19937 random(GetParam());
  std::vector<Candidate> candidates = RandomCandidates(random);
  for (Candidate& candidate : candidates) {
    candidate.fixed = random() % 8 == 0;
    candidate.reluctance = random() % 4 == 0 ? Candidate::kMostReluctance : 0;
  }
  Spread(candidates, MiB(200), MiB(32));
  EXPECT_GE(Chosen(candidates), MiB(200));
  for (const Candidate& candidate : candidates)
    EXPECT_FALSE(candidate.chosen && (candidate.fixed || candidate.reluctance > 0));
}

}  // namespace
}  // namespace forefetch
