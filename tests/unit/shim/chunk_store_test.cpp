#include "shim/engines/pinned/tiers/chunk_store.h"

#include <gtest/gtest.h>

#include <thread>

#include "base/driver.h"
#include "tests/unit/shim/simgpu_fixture.h"

namespace forefetch::pinned {
namespace {

constexpr Bytes kLimit = MiB(8);

class ChunkStoreTest : public SimgpuTest {
 protected:
  // Takes the whole limit again and again, while another thread destroys whatever is idle.
  int RefusalsWhileTrimmed(ChunkStore& store) {
    const std::jthread trimmer([&](const std::stop_token& stop) {
      const ScopedContext current(context_);
      while (!stop.stop_requested()) store.Trim(0);
    });
    int refusals = 0;
    for (int round = 0; round < 1000; ++round) {
      EXPECT_TRUE(store.Reserve(kLimit));
      const std::optional<Backing> chunks = store.TakeReserved(kLimit, Purpose::kBacking);
      if (chunks) store.Give(*chunks);
      refusals += chunks ? 0 : 1;
      std::this_thread::yield();
    }
    return refusals;
  }
};

TEST_F(ChunkStoreTest, DeviceMemoryThatIsBeingTrimmedCanBeTaken) {
  ChunkStore card(0, nullptr);
  card.set_limit(kLimit);
  EXPECT_EQ(RefusalsWhileTrimmed(card), 0);
}

TEST_F(ChunkStoreTest, HostMemoryThatIsBeingTrimmedCanBeTaken) {
  HostLedger ledger(kLimit);
  ChunkStore host(0, &ledger);
  EXPECT_EQ(RefusalsWhileTrimmed(host), 0);
}

}  // namespace
}  // namespace forefetch::pinned
