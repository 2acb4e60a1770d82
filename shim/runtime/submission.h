// The slow path of one launch, copy or memset: everything around the driver's own call.
#pragma once

#include <memory>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "shim/runtime/argument_scanner.h"
#include "shim/runtime/process.h"

namespace forefetch {

class Submission {
 public:
  Submission(Process& process, tracer::LaunchKind kind, CUstream stream)
      : process_(process),
        kind_(kind),
        stream_(stream),
        scanner_(process.regions(), &process.host_buffers()) {}
  Submission(const Submission&) = delete;
  Submission& operator=(const Submission&) = delete;
  // Ends the launch's lease. The work has been issued by now, so no failure may reach the program.
  ~Submission();

  void AddArguments(const runtime::Launch& launch);
  void AddRange(Range range) { scanner_.AddRange(range); }

  // Makes everything named valid. The driver's call may follow success.
  CUresult Begin();
  // Instead of `Begin`, for a call whose addresses are used later.
  CUresult KeepAll(Lease& lease) const;

  tracer::LaunchIndex index() const { return work_.index; }

 private:
  CUresult Gather();
  void AddUnits(const Mention& mention);
  void NoteScales();
  void ConsultPolicy();
  void Record(std::uint64_t began_ns, std::uint64_t stall_ns) const;

  Process& process_;
  const tracer::LaunchKind kind_;
  CUstream stream_;
  ArgumentScanner scanner_;
  std::shared_ptr<Device> device_;
  bool acquired_ = false;
  // The same units, for the policy and for the engine.
  absl::InlinedVector<Need, 8> needs_;
  absl::InlinedVector<Access, 8> accesses_;
  absl::InlinedVector<SmallAccess, 8> small_accesses_;
  Lease elsewhere_;  // On other contexts' memory that may be named by chance.
  Work work_;
  std::uint64_t blocks_ = 0;
  KernelTimer::Shape shape_ = 0;  // 0 if it is not timed.
  std::optional<Event> began_;
};

}  // namespace forefetch
