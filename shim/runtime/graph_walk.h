// One launch of a graph under pressure. To the policy and the engine, each step is a launch.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <span>

#include "shim/graphs/slices.h"
#include "shim/runtime/submission.h"

namespace forefetch {

// Null for a step that uses no memory.
std::unique_ptr<Submission> Describe(Process& process, const graphs::Step& step, CUstream stream,
                                     Submission::Purpose purpose = Submission::Purpose::kNode);

class GraphWalk {
 public:
  GraphWalk(Process& process, std::span<const graphs::Step* const> steps, graphs::Slices& slices,
            CUstream stream)
      : process_(process), steps_(steps), slices_(slices), stream_(stream) {}
  GraphWalk(const GraphWalk&) = delete;
  GraphWalk& operator=(const GraphWalk&) = delete;
  ~GraphWalk() { Release(examined()); }

  // Launches the program's own executable, if all that it names is on the card and it is `usable`.
  // Otherwise it gives nothing, and InPieces follows.
  std::optional<CUresult> Whole(runtime::DriverCall call, absl::FunctionRef<bool()> usable);
  // Cuts before each step that a move concerns, and after it.
  CUresult InPieces();

 private:
  std::size_t examined() const { return issued_ + waiting_.size(); }
  Submission* At(std::size_t position) const { return waiting_[position - issued_].get(); }
  // Of the next step that has not been.
  CUresult Examine();
  CUresult Begin(bool deferred);
  // Gives the driver the steps that have begun.
  CUresult Flush();
  CUresult Issue(runtime::DriverCall call);
  // Of the steps before that position.
  void Release(std::size_t end);

  Process& process_;
  const std::span<const graphs::Step* const> steps_;
  graphs::Slices& slices_;
  CUstream stream_;

  // Steps are examined, begun and issued, each in order.
  std::size_t issued_ = 0;
  std::size_t begun_ = 0;
  std::deque<std::unique_ptr<Submission>> waiting_;  // From `issued_` on.
};

}  // namespace forefetch
