// Ties GPU work to launches by correlation id, and faults to GPU work by time.
//
// CUPTI's fault and migration records name no kernel, and arrive before the record of the kernel
// that caused them, which is written only when it ends. So they are held here until it is known.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "tracer/events/events.h"

namespace forefetch::tracer {

// Makes no CUDA call and reads no clock. Its memory is bounded. Not thread-safe.
class Attributor {
 public:
  using Held = std::variant<GpuFault, Migration>;
  using HostTime = std::chrono::steady_clock::time_point;

  enum class Expect : std::uint8_t {
    kRecord,  // A kernel: its record is certain to come.
    kMaybe,   // A copy or a graph, which may do no work on the GPU.
  };

  // A driver call is about to submit work, at `time_ns` on CUPTI's clock.
  void Submitted(std::uint32_t correlation, LaunchIndex launch, Expect expect,
                 std::uint64_t time_ns);
  // The call's record has come, or none will. Returns its launch.
  LaunchIndex Close(std::uint32_t correlation);
  // Work occupied the device from `start_ns` to `end_ns`.
  void Ran(Processor device, std::uint64_t start_ns, std::uint64_t end_ns, Culprit culprit);

  void Hold(const Held& held) { held_.push_back({held, {}}); }
  bool overfull() const { return held_.size() > kMaxHeld; }

  // Releases the held events whose culprit is now known, or will never be, with it filled in.
  void Settle(HostTime now, absl::FunctionRef<void(const Held&)> release);
  void SettleAll(absl::FunctionRef<void(const Held&)> release);

  // The program has waited for this call's kernel.
  void Finished(std::uint32_t correlation);
  // Positions in the order of submission: of the last kernel that must have finished, and of the
  // last that had a record. A flush brings the second up to the first, unless another tool has
  // taken over CUPTI's buffers.
  struct Progress {
    std::uint64_t finished;
    std::uint64_t reported;
  };
  Progress progress() const;

 private:
  static constexpr std::size_t kMaxCalls = std::size_t{1} << 17;
  static constexpr std::size_t kMaxIntervals = std::size_t{1} << 16;
  static constexpr std::size_t kMaxHeld = std::size_t{1} << 18;

  struct Call {
    std::uint32_t correlation;
    Expect expect;
    bool open;
    LaunchIndex launch;
    std::uint64_t time_ns;
    std::uint64_t kernels;  // Submitted up to and including this call.
    HostTime waiting_since;
  };
  struct Interval {
    std::uint64_t start_ns;
    std::uint64_t end_ns;
    Culprit culprit;
  };
  struct Waiting {
    Held held;
    HostTime since;
  };
  struct Match {
    const Interval* interval = nullptr;
    bool inside = false;
  };

  void GiveUpOnLostCalls(HostTime now);
  Match Find(const Held& held) const;
  static void Release(Held& held, Match match, absl::FunctionRef<void(const Held&)> release);

  // Calls are numbered in order of submission; calls_ holds the latest, from first_call_.
  std::deque<Call> calls_;
  absl::flat_hash_map<std::uint32_t, std::uint64_t> numbers_;
  std::uint64_t first_call_ = 0;
  std::uint64_t first_open_ = 0;
  std::uint64_t overtaken_before_ = 0;
  std::uint64_t kernels_ = 0;
  std::uint64_t kernels_finished_ = 0;
  std::uint64_t kernels_accounted_ = 0;
  std::uint64_t unmatched_records_ = 0;

  absl::flat_hash_map<Processor, std::deque<Interval>> intervals_;  // By start.
  std::vector<Waiting> held_;
};

}  // namespace forefetch::tracer
