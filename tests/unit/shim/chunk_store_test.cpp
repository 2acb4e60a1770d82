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

TEST_F(ChunkStoreTest, IdleChunksFitASmallerCopyUpToALimit) {
  HostLedger ledger(MiB(256));
  ChunkStore host(0, &ledger);
  for (const Bytes size : {MiB(32), MiB(32), MiB(8)})
    ASSERT_TRUE(host.Grow(size, Purpose::kBacking));
  EXPECT_EQ(host.IdleFit(MiB(40), MiB(64)), MiB(40));
  EXPECT_EQ(host.IdleFit(MiB(36), MiB(64)), MiB(40));
  EXPECT_EQ(host.IdleFit(MiB(46), MiB(64)), MiB(64));
  EXPECT_EQ(host.IdleFit(MiB(46), MiB(62)), MiB(46));
  EXPECT_EQ(host.IdleFit(MiB(80), MiB(112)), MiB(80));
}

TEST_F(ChunkStoreTest, ATakerUnpinsOnlyWhatItReplaces) {
  HostLedger ledger(MiB(256));
  ChunkStore host(0, &ledger);
  for (int i = 0; i < 6; ++i) ASSERT_TRUE(host.Grow(MiB(32), Purpose::kBacking));
  ASSERT_TRUE(host.Reserve(MiB(16)));
  const std::optional<Backing> chunks = host.TakeReserved(MiB(16), Purpose::kCopy);
  EXPECT_EQ(host.held(), MiB((5 * 32) + 16));
  host.Give(chunks.value_or(Backing()));
}

}  // namespace
}  // namespace forefetch::pinned
