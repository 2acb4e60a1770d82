// Stream capture and its prohibitions. Each Require* invalidates the captures that it conflicts
// with before it throws.
#pragma once

#include <vector>

#include "tests/simgpu/driver/graph.h"

namespace simgpu {

struct Capture {
  CUstreamCaptureMode mode{};
  const Thread* thread = nullptr;
  std::vector<StreamPtr> streams;  // The first began it. Empty once it has ended.
  Graph* graph = nullptr;
  bool made_graph = false;  // It did not begin with one of the program's.
  std::uint64_t id = 0;
  // What cuStreamGetCaptureInfo points at.
  std::vector<CUgraphNode> told_nodes = {};
  std::vector<CUgraphEdgeData> told_edges = {};
  bool invalidated = false;
};

// Whether work for the stream must become a node. Throws if its capture is invalid.
bool Capturing(const Stream& stream);
// Adds a node to the stream's capture. If `programmatic`, so are its edges from kernels.
CUresult CaptureNode(Stream& stream, Action action, bool programmatic = false);
// Makes `stream` wait for `event`, when either is part of a capture.
void JoinCapture(const StreamPtr& stream, const Event& event);

void RequireUnsafeCallsAllowed();
void RequireNotCapturing(const Stream& stream);
void RequireNotCapturing(const Context& context);
void RequireNotCaptured(const Event& event);

// Ends the captures of a context that is going away.
void AbandonCaptures(const Context& context);

}  // namespace simgpu
