#include "shim/engines/pinned/movers/mover.h"

#include <sys/prctl.h>

#include <exception>

#include "base/log.h"
#include "base/thread.h"

namespace forefetch::pinned {
namespace {

// Events are polled, because the thread waits for several at once and for new requests too.
constexpr absl::Duration kPollInterval = absl::Microseconds(20);

}  // namespace

bool Mover::Start(CUcontext context, const char* name) {
  if (!stream_) {
    FOREFETCH_WARN_ONCE("cannot create streams; data will move only while the GPU is idle");
    return false;
  }
  thread_ = StartThread(name, [this, context] { Run(context); });
  return thread_.joinable();
}

void Mover::Stop() {
  {
    const absl::MutexLock lock(&table.mutex);
    stopping_ = true;
    table.requested.SignalAll();
  }
  if (thread_.joinable()) thread_.join();
}

void Mover::Run(CUcontext context) {
  prctl(PR_SET_TIMERSLACK, 1000);  // NOLINT(cppcoreguidelines-pro-type-vararg)
  const ScopedContext current(context);
  const RelaxedCapture relaxed;
  const absl::MutexLock lock(&table.mutex);
  try {
    Serve();
    return;
  } catch (const std::exception& error) {
    FOREFETCH_WARN_ONCE("streaming failed (%s); data will move only while the GPU is idle",
                        error.what());
  }
  table.ForbidStreaming();
  // An attempt that throws still ends a claim, and leaves that segment lost.
  for (bool done = false; !done;) {
    try {
      Abandon();
      done = true;
    } catch (const std::exception& error) {
      FOREFETCH_WARN_ONCE("could not undo a move (%s); using that memory will fail", error.what());
    }
  }
}

void Mover::Serve() {
  while (true) {
    // Keeping the link fed comes before finishing what has crossed it.
    const Outcome begun = !stopping_ && table.may_stream() ? Begin() : Outcome::kIdle;
    const Outcome advanced = Advance();
    if (begun == Outcome::kProgressed || advanced == Outcome::kProgressed) continue;
    if (begun == Outcome::kAwaitsGpu || advanced == Outcome::kAwaitsGpu) {
      table.requested.WaitWithTimeout(&table.mutex, kPollInterval);
    } else if (stopping_) {
      return;
    } else {
      table.requested.Wait(&table.mutex);
    }
  }
}

}  // namespace forefetch::pinned
