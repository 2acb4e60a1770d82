// Stream capture and its prohibitions. Each Require* invalidates the captures that it conflicts
// with before it throws.
#pragma once

#include <vector>

#include "tests/simgpu/driver/state.h"

namespace simgpu {

struct Graph {
  // In an order that respects their dependencies. A launch runs them one after another.
  std::vector<Work> nodes;
  // Clones and executables share these. A real launch holds them too, until it has run.
  std::vector<std::shared_ptr<void>> user_objects;
};

struct Capture {
  CUstreamCaptureMode mode{};
  const Thread* thread = nullptr;
  std::vector<StreamPtr> streams;  // The first began it. Empty once it has ended.
  std::shared_ptr<Graph> graph;
  std::uint64_t id = 0;
  CUgraphNode last_node = nullptr;  // What cuStreamGetCaptureInfo points at.
  bool invalidated = false;
};

// Adds `work` to the stream's capture, if it has one.
bool Captured(Stream& stream, const Work& work);
// Makes `stream` wait for `event`, when either is part of a capture.
void JoinCapture(const StreamPtr& stream, const Event& event);

void RequireUnsafeCallsAllowed();
void RequireNotCapturing(const Stream& stream);
void RequireNotCapturing(const Context& context);
void RequireNotCaptured(const Event& event);

// Ends the captures of a context that is going away.
void AbandonCaptures(const Context& context);

}  // namespace simgpu
