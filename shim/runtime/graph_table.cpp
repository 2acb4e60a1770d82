#include "shim/runtime/graph_table.h"

#include <bit>

#include "shim/runtime/graph_program.h"

namespace forefetch {

// A program ends its leases as it goes, so it must not go under the lock.
void GraphTable::Add(CUgraphExec executable, std::shared_ptr<GraphProgram> program) {
  const absl::MutexLock lock(&mutex_);
  programs_[executable].swap(program);
}

std::shared_ptr<GraphProgram> GraphTable::Find(CUgraphExec executable) const {
  const absl::ReaderMutexLock lock(&mutex_);
  const auto it = programs_.find(executable);
  return it != programs_.end() ? it->second : nullptr;
}

std::shared_ptr<GraphProgram> GraphTable::Take(CUgraphExec executable) {
  const absl::MutexLock lock(&mutex_);
  auto node = programs_.extract(executable);
  return node.empty() ? nullptr : std::move(node.mapped());
}

void GraphTable::RemoveAll(CUcontext context) {
  std::vector<std::shared_ptr<GraphProgram>> removed;
  const absl::MutexLock lock(&mutex_);
  absl::erase_if(programs_, [&](const auto& entry) {
    if (entry.second->context() != context) return false;
    removed.push_back(entry.second);
    return true;
  });
}

std::shared_ptr<void> GraphTable::AddBodies(CUgraphNode node, std::span<const CUgraph> bodies) {
  auto list = std::make_shared<std::vector<CUgraph>>(bodies.begin(), bodies.end());
  const absl::MutexLock lock(&mutex_);
  if (std::has_single_bit(bodies_.size()))
    absl::erase_if(bodies_, [](const auto& entry) { return entry.second.expired(); });
  bodies_[node] = list;
  return list;
}

std::optional<std::vector<CUgraph>> GraphTable::BodiesOf(CUgraphNode node) const {
  const absl::ReaderMutexLock lock(&mutex_);
  const auto it = bodies_.find(node);
  const auto list = it != bodies_.end() ? it->second.lock() : nullptr;
  return list ? std::optional(*list) : std::nullopt;
}

}  // namespace forefetch
