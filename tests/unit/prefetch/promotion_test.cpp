#include "prefetch/policy/promotion.h"

#include <gtest/gtest.h>

namespace forefetch {
namespace {

// A transfer takes 1 ms, so a swap takes 3.2.
Promotion::FarRead Read(Tick now, double milliseconds) {
  return {.address = 4096,
          .now = now,
          .bytes = 10'000'000,
          .ns = milliseconds * 1e6,
          .link_bytes_per_ns = 10};
}

TEST(PromotionTest, OneReadThatCostsMoreThanASwapDisplacesAnything) {
  EXPECT_EQ(Promotion().Weigh(Read(5, 4)).displaces_before, kNever);
}

TEST(PromotionTest, ADebtDisplacesOnlyWhatSatIdleWhileItGrew) {
  Promotion promotion;
  EXPECT_EQ(promotion.Weigh(Read(5, 2)).displaces_before, -kNever);
  EXPECT_EQ(promotion.Weigh(Read(9, 2)).displaces_before, 5);
  EXPECT_EQ(promotion.Weigh(Read(12, 2)).displaces_before, -kNever);
}

TEST(PromotionTest, ANewTensorInheritsNoDebt) {
  Promotion promotion;
  promotion.Weigh(Read(5, 2));
  promotion.Forgive(4096, 8192);
  EXPECT_EQ(promotion.Weigh(Read(9, 2)).displaces_before, -kNever);
}

TEST(PromotionTest, APlanIsWrongOnlyToLeaveADenseReadFar) {
  for (const double milliseconds : {0.1, 1.0}) {
    Promotion::FarRead read = Read(5, milliseconds);
    read.under_plan = read.planned_far = true;
    const Promotion::Verdict verdict = Promotion().Weigh(read);
    EXPECT_EQ(verdict.misjudged, milliseconds > 0.5);
    EXPECT_FALSE(verdict.takes_free_room);
  }
}

}  // namespace
}  // namespace forefetch
