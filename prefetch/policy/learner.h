// Keeps the history of uses, and makes plans from it on a thread of its own.
#pragma once

#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "prefetch/learn/reach.h"
#include "prefetch/policy/moves.h"
#include "prefetch/policy/replayer.h"

namespace forefetch {

class Learner {
 public:
  enum class Goal : std::uint8_t {
    kRemember,  // Only extend the history.
    kReview,    // Plan again if faults show that the plan misses something.
    kPlan,
  };
  struct Lesson {
    std::vector<Use> uses;  // Those since the previous lesson.
    Tick now = 0;           // The first tick that they do not cover.
    Goal goal = Goal::kRemember;
    Survey survey;  // Empty for kRemember.
  };
  struct Outcome {
    // Has followed the history up to the lesson's `now`. Null if there is nothing new to follow.
    std::unique_ptr<Replayer> replayer;
    Bytes floor_bytes = 0;  // What furthest-next-use would fetch a cycle.
    bool searched = true;
  };

  explicit Learner(bool keeps_resident_set) : keeps_resident_set_(keeps_resident_set) {}
  ~Learner() { Stop(); }

  void Stop() ABSL_LOCKS_EXCLUDED(mutex_);

  // One lesson at a time: its outcome must be taken before the next is submitted. False if there is
  // no thread to study it.
  [[nodiscard]] bool Submit(Lesson lesson) ABSL_LOCKS_EXCLUDED(mutex_);
  std::optional<Outcome> TakeOutcome() ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns when no lesson is being studied, or after `limit`.
  void AwaitOutcome(absl::Duration limit) ABSL_LOCKS_EXCLUDED(mutex_);

  // Plans an earlier run's cycle. Call it before the first lesson.
  Outcome PlanRecorded(Cycle cycle, const Survey& survey);

 private:
  Outcome PlanCycle(Cycle cycle, const Survey& survey, double laps) const;
  void Run() ABSL_LOCKS_EXCLUDED(mutex_);
  Outcome Study(const Lesson& lesson);
  // Enters faults that no known use explains, and returns the bytes of those since `settled_at_`.
  Bytes MergeFaults(std::vector<Use> faults);

  const bool keeps_resident_set_;
  std::vector<Use> history_;  // The thread's own.
  Bytes planned_bytes_ = 0;   // Likewise.
  Tick settled_at_ = 0;       // Likewise. Earlier faults are no fault of the latest plan.
  Reach reach_;               // Likewise.

  absl::Mutex mutex_;
  std::optional<Lesson> lesson_ ABSL_GUARDED_BY(mutex_);
  std::optional<Outcome> outcome_ ABSL_GUARDED_BY(mutex_);
  bool studying_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace forefetch
