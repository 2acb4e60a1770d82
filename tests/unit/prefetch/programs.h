// Launch sequences for the planner's tests: recorded ones, and models made to order.
#pragma once

#include <string>
#include <vector>

#include "prefetch/policy/pilot.h"

namespace forefetch::testing {

struct Program {
  std::vector<std::vector<Need>> launches;
  std::vector<Tick> step_starts;  // The answer key. Its last entry is the end of the last step.

  void Launch(std::vector<Need> needs) { launches.push_back(std::move(needs)); }
  void MarkStep() { step_starts.push_back(std::ssize(launches)); }
  std::vector<Use> History(Tick end) const;
  Cycle Slice(Tick from, Tick to) const;

  // One step through units [first, first + layers), with scratch memory between them.
  void AddPass(int first, int layers, Bytes size, int skipped_layer = -1);
};

Need Unit(int id, Bytes size);

// tests/fixtures/traces/NAME.trace.gz
Program LoadTrace(const std::string& name);

}  // namespace forefetch::testing
