// An instantiated graph.
#pragma once

#include "tests/simgpu/driver/graph.h"

namespace simgpu {

struct Executable {
  std::shared_ptr<Graph> graph;                     // A clone that only the driver sees.
  std::unordered_map<std::uint64_t, Node*> copies;  // By the id of the node that was instantiated.
  std::uint64_t flags = 0;
  OperationPtr last_launch;
};

std::shared_ptr<Executable> GetExecutable(CUgraphExec handle);

// The same action, with the operands of a copy or memset bound to their present mappings.
Action Rebound(const Action& action);

}  // namespace simgpu
