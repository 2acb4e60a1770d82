// The process's executable graphs, and the bodies of its conditional nodes.
#pragma once

#include <cuda.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"

namespace forefetch {

class GraphProgram;

// Thread-safe.
class GraphTable {
 public:
  void Add(CUgraphExec executable, std::shared_ptr<GraphProgram> program)
      ABSL_LOCKS_EXCLUDED(mutex_);
  std::shared_ptr<GraphProgram> Find(CUgraphExec executable) const ABSL_LOCKS_EXCLUDED(mutex_);
  std::shared_ptr<GraphProgram> Take(CUgraphExec executable) ABSL_LOCKS_EXCLUDED(mutex_);
  // Call it while the context still exists.
  void RemoveAll(CUcontext context) ABSL_LOCKS_EXCLUDED(mutex_);

  // Each executable that can be launched from the device keeps a copy of this.
  std::shared_ptr<void> device_launch() const { return device_launch_; }
  bool any_device_launch() const { return device_launch_.use_count() > 1; }

  // They are remembered for as long as the result is kept.
  std::shared_ptr<void> AddBodies(CUgraphNode node, std::span<const CUgraph> bodies)
      ABSL_LOCKS_EXCLUDED(mutex_);
  std::optional<std::vector<CUgraph>> BodiesOf(CUgraphNode node) const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  const std::shared_ptr<void> device_launch_ = std::make_shared<char>();

  mutable absl::Mutex mutex_;
  absl::flat_hash_map<CUgraphExec, std::shared_ptr<GraphProgram>> programs_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<CUgraphNode, std::weak_ptr<std::vector<CUgraph>>> bodies_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace forefetch
