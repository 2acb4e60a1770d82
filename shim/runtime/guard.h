// What every way into the runtime has in common.
#pragma once

#include <cuda.h>

#include <exception>
#include <utility>

#include "base/log.h"
#include "shim/cuda/cuda_handles.h"
#include "shim/cuda/launch_gate.h"

namespace forefetch {

inline constinit thread_local bool inside_runtime = false;

// No exception gets past it.
template <typename Body>
CUresult Guarded(Body body) noexcept {
  const bool outer = std::exchange(inside_runtime, true);
  CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
  try {
    result = body();
  } catch (const std::exception& error) {
    FOREFETCH_WARN_ONCE("a call failed inside forefetch: %s", error.what());
  }
  inside_runtime = outer;
  return result;
}

// The same for a step whose failure is not the program's concern.
void Attempt(auto body) noexcept {
  Guarded([&] {
    body();
    return CUDA_SUCCESS;
  });
}

// Makes the program's call, which waits while an engine holds launches back.
CUresult ThroughGate(auto call) {
  Gate().Enter();
  const CUresult result = call();
  Gate().Leave();
  return result;
}

// Keeps our own driver calls from spoiling a capture, which another thread may begin at any time.
// Not for use around the program's call.
using SpareCaptures = RelaxedCapture;

}  // namespace forefetch
