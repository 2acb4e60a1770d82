// The process's one recording: events go in from any thread, and a background thread writes them.
//
// Everything here is thread-safe. A forked child starts out not recording and never touches its
// parent's file. A recording still running at exit is finished then.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tracer/cupti/clock.h"
#include "tracer/events/events.h"

namespace forefetch::tracer {

namespace internal {
inline std::atomic<bool> recording{false};
}  // namespace internal

// One relaxed load. Test it before building an event.
inline bool Recording() noexcept { return internal::recording.load(std::memory_order_relaxed); }

// Encodes the event into this thread's buffer. It never waits for a write: when the buffers are
// full the event is dropped and counted. Only a recording's first event may create the file. Does
// nothing when not recording. Safe under any lock.
void Record(const Event& event) noexcept;

// What the runtime knows of the process.
struct RunInfo {
  std::string engine;  // "managed", "pinned", or "observe" and the like.
  std::uint64_t gpu_budget = 0;
  std::vector<Device> devices{};  // From DescribeDevices() (tracer/format/process_metadata.h).
  bool hooked = true;             // Whether calls come through the preload's hooks.
  // Called with true just after a recording starts: Record() the live allocations, their tensors
  // and the kernel names, then every launch. Announcing one twice is harmless. Called with false
  // just before it stops. It runs on the thread that starts or stops, and must not itself start or
  // stop.
  std::function<void(bool recording)> on_recording{};
};

// The runtime calls this once, after the first cuInit has succeeded and with none of its own locks
// held. Starts recording if the `record` option is set; a failure to start is a warning.
void AttachRuntime(RunInfo info) noexcept;

// CUDA must be initialised. `%p` and `%r` in the path expand to pid and rank. Returns the
// path taken, which differs when another process has that one (tracer/format/profile_path.h).
absl::StatusOr<std::string> StartRecording(std::string_view path_pattern);

struct RecordingTotals {
  std::string path;
  std::uint64_t written = 0;
  std::uint64_t dropped = 0;
  std::uint64_t launches = 0;
  bool idle = false;  // The `record` option started it, and the process gave the GPU no work.
};

// Finishes the file. It does not wait for the GPU: work still running has no GPU times.
absl::StatusOr<RecordingTotals> StopRecording();

// The file of the current or latest recording, or "".
std::string RecordingPath();

// Names an address range in this recording and in later ones. See Label.
absl::Status SetLabel(std::uint64_t address, std::uint64_t size, std::string_view text);

}  // namespace forefetch::tracer
