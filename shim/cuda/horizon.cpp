#include "shim/cuda/horizon.h"

#include "shim/cuda/unlocked.h"

namespace forefetch {
namespace {

// Each fence that passes costs the engine a look at every segment.
constexpr Tick kLaunchesBetweenFences = 16;

}  // namespace

bool Horizon::Advance(Tick tick, const RecordFence& record, absl::Mutex& mutex) {
  if (fence_) {
    bool done = true;
    for (const Event& event : fence_->events) {
      const Event::Progress progress = event.Query();
      if (progress == Event::Progress::kPending) return false;
      done &= progress == Event::Progress::kDone;
    }
    if (done) Pass(fence_->begun);
    watched_ |= !done;
    fence_.reset();
    return done;
  }
  if (!watched_ || tick < next_fence_at_) return false;
  next_fence_at_ = tick + kLaunchesBetweenFences;
  watched_ = false;
  const Stamp begun = Begin();
  std::optional<std::vector<Event>> events;
  {
    const Unlocked unlocked(mutex);
    events = record();
  }
  if (events && !fence_) {
    fence_ = {begun, std::move(*events)};
  } else {
    watched_ = true;
  }
  return false;
}

}  // namespace forefetch
