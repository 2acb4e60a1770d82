// A background thread that runs one function at intervals.
#pragma once

#include <functional>
#include <thread>

#include "absl/synchronization/notification.h"
#include "absl/time/time.h"

namespace forefetch::tracer {

// The thread takes none of the program's signals. The destructor waits for a call in progress.
class PeriodicThread {
 public:
  // `name` shows in debuggers, and has at most 15 characters.
  PeriodicThread(const char* name, absl::Duration period, std::function<void()> function);
  PeriodicThread(const PeriodicThread&) = delete;
  PeriodicThread& operator=(const PeriodicThread&) = delete;
  ~PeriodicThread();

  // False where the process may have no more threads.
  bool running() const { return thread_.joinable(); }

  // For exit handlers, before they destroy one. A signal handler may have called exit() while this
  // thread was inside the tracer or a traced launch, holding a lock that the others need. If so,
  // this idles every such thread for good and returns false: nothing may then be waited for.
  static bool CanWaitAtExit();

 private:
  absl::Notification stop_;
  std::thread thread_;
};

}  // namespace forefetch::tracer
