#include "shim/engines/pinned/movers/mapper.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "base/driver.h"
#include "tests/unit/shim/simgpu_fixture.h"

namespace forefetch::pinned {
namespace {

constexpr Bytes kLimit = MiB(8);

using MapperTest = SimgpuTest;

// The fetcher takes a refusal for the driver's failure, so it must not be one of two threads that
// both saw the same room.
TEST_F(MapperTest, RoomSeenUnderTheTablesLockCanBeTaken) {
  HostLedger ledger(0);
  Tiers tiers(0, ledger);
  tiers.card.set_limit(kLimit);
  SegmentTable table(0);
  const Mapper mapper(table, tiers);

  std::atomic<int> taken = 0;
  std::atomic<int> refused = 0;
  const auto compete = [&] {
    const ScopedContext own(context_);
    while (taken + refused < 200'000) {
      const absl::MutexLock lock(&table.mutex);
      if (tiers.card.room() < kLimit) continue;
      std::optional<Backing> chunks = mapper.Take(Tier::kCard, kLimit);
      ++(chunks ? taken : refused);
      if (chunks) tiers.Give(*chunks);
    }
  };
  std::thread rival(compete);
  compete();
  rival.join();
  EXPECT_EQ(refused, 0);
}

}  // namespace
}  // namespace forefetch::pinned
