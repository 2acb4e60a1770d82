#include "shim/engines/pinned/movers/mover.h"

#include <sys/prctl.h>

#include "base/log.h"
#include "base/thread.h"

namespace forefetch::pinned {
namespace {

// Events are polled, because the thread waits for several at once and for new requests too.
constexpr absl::Duration kPollInterval = absl::Microseconds(20);

}  // namespace

bool Mover::Start(const char* name) {
  if (!stream_) {
    FOREFETCH_WARN_ONCE("cannot create streams; data will move only while the GPU is idle");
    return false;
  }
  thread_ = StartThread(name, [this] { Run(); });
  return thread_.joinable();
}

void Mover::Stop() {
  {
    const absl::MutexLock lock(&residency_.mutex);
    stopping_ = true;
    residency_.requested.SignalAll();
  }
  if (thread_.joinable()) thread_.join();
}

void Mover::Run() {
  prctl(PR_SET_TIMERSLACK, 1000);  // NOLINT(cppcoreguidelines-pro-type-vararg)
  const ScopedContext context(residency_.setup.context);
  const RelaxedCapture relaxed;
  const absl::MutexLock lock(&residency_.mutex);
  while (true) {
    // Keeping the link fed comes before finishing what has crossed it.
    const Outcome begun = !stopping_ && residency_.may_stream() ? Begin() : Outcome::kIdle;
    const Outcome advanced = Advance();
    if (begun == Outcome::kProgressed || advanced == Outcome::kProgressed) continue;
    if (begun == Outcome::kAwaitsGpu || advanced == Outcome::kAwaitsGpu) {
      residency_.requested.WaitWithTimeout(&residency_.mutex, kPollInterval);
    } else if (stopping_) {
      return;
    } else {
      residency_.requested.Wait(&residency_.mutex);
    }
  }
}

}  // namespace forefetch::pinned
