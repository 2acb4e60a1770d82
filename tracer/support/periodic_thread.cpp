#include "tracer/support/periodic_thread.h"

#include <atomic>
#include <exception>
#include <utility>

#include "base/log.h"
#include "base/thread.h"
#include "tracer/support/current_launch.h"
#include "tracer/support/lock.h"

namespace forefetch::tracer {
namespace {

std::atomic<bool> abandoned{false};

}  // namespace

PeriodicThread::PeriodicThread(const char* name, absl::Duration period,
                               std::function<void()> function) {
  thread_ = StartThread(name, [this, name, period, function = std::move(function)] {
    while (!stop_.WaitForNotificationWithTimeout(period)) {
      try {
        if (!abandoned) function();
      } catch (const std::exception& error) {
        FOREFETCH_WARN_ONCE("%s: %s", name, error.what());
      }
    }
  });
}

PeriodicThread::~PeriodicThread() {
  stop_.Notify();
  if (thread_.joinable()) thread_.join();
}

bool PeriodicThread::CanWaitAtExit() {
  if (Lock::AnyOnThisThread() || internal::current_launch != kNoLaunch) abandoned = true;
  return !abandoned;
}

}  // namespace forefetch::tracer
