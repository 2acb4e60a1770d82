#include "shim/runtime/graph_walk.h"

#include <algorithm>

#include "base/counters.h"
#include "shim/runtime/escapes.h"
#include "shim/runtime/guard.h"
#include "tracer/cupti/gpu_tracer.h"

namespace forefetch {

std::unique_ptr<Submission> Describe(Process& process, const graphs::Step& step, CUstream stream,
                                     Submission::Purpose purpose) {
  const std::optional<Transfer> transfer = graphs::TransferOf(step.parameters());
  if (!transfer && step.kernel() == nullptr) return nullptr;
  auto submission = std::make_unique<Submission>(
      process, transfer ? KindOf(*transfer) : tracer::LaunchKind::kKernel, stream, purpose);
  if (transfer) {
    submission->AddRange(transfer->destination);
    submission->AddRange(transfer->source);
  } else {
    submission->AddArguments(graphs::ToLaunch(*step.kernel(), stream));
  }
  return submission;
}

CUresult GraphWalk::Examine() {
  const graphs::Step& step = *steps_[examined()];
  const auto& submission = waiting_.emplace_back(Describe(process_, step, stream_));
  for (const graphs::Step* earlier : step.earlier)
    submission->AddEarlier(graphs::ToLaunch(*earlier->kernel(), stream_));
  return submission ? submission->Examine() : CUDA_SUCCESS;
}

CUresult GraphWalk::Begin(bool deferred) {
  const std::optional<Transfer> transfer = graphs::TransferOf(steps_[begun_]->parameters());
  Submission* submission = At(begun_++);
  if (submission == nullptr) return CUDA_SUCCESS;
  ProcessCounters().launches.fetch_add(1, std::memory_order_relaxed);
  ProcessCounters().examined_launches.fetch_add(1, std::memory_order_relaxed);
  CUresult result = submission->Begin(deferred);
  if (result == CUDA_SUCCESS && transfer && process_.engine() == EngineKind::kPinned)
    result = runtime::ExamineUpload(process_, *transfer, stream_);
  return result == CUDA_SUCCESS ? result : StickyErrorOr(result);
}

void GraphWalk::Release(std::size_t end) {
  for (; issued_ < end; ++issued_) waiting_.pop_front();
}

CUresult GraphWalk::Issue(runtime::DriverCall call) {
  const Submission* first = waiting_.empty() ? nullptr : waiting_.front().get();
  return runtime::WithRoom([&] {
    return ThroughGate([&] {
      const tracer::LaunchScope scope(first != nullptr ? first->index() : tracer::kNoLaunch);
      return call();
    });
  });
}

CUresult GraphWalk::Flush() {
  while (issued_ < begun_) {
    const auto rest = steps_.subspan(issued_, begun_ - issued_);
    const auto kernels =
        rest.first(std::ranges::find(rest, nullptr, &graphs::Step::kernel) - rest.begin());
    if (CUgraphExec slice = slices_.Find(issued_, kernels)) {
      const CUresult result = Issue([&] { return Cuda().GraphLaunch(slice, stream_); });
      if (result != CUDA_SUCCESS) return result;
      ++ProcessCounters().graph_slices;
      Release(issued_ + kernels.size());
      continue;
    }
    for (const graphs::Step* step : kernels.empty() ? rest.first(1) : kernels) {
      const CUresult result = Issue([&] { return step->Issue(stream_); });
      if (result != CUDA_SUCCESS) return result;
      Release(issued_ + 1);
    }
  }
  return CUDA_SUCCESS;
}

std::optional<CUresult> GraphWalk::Whole(runtime::DriverCall call,
                                         absl::FunctionRef<bool()> usable) {
  // A profile shows each kernel with its own uses and time.
  if (Gate().Has(LaunchGate::kRecording) || !usable()) return std::nullopt;
  while (examined() < steps_.size()) {
    if (const CUresult result = Examine(); result != CUDA_SUCCESS) return result;
    if (waiting_.back() && waiting_.back()->readiness() == Readiness::kAbsent) return std::nullopt;
  }
  while (begun_ < steps_.size()) {
    if (const CUresult result = Begin(true); result != CUDA_SUCCESS) return result;
  }
  // Nothing that it names can move any more.
  if (!usable()) return std::nullopt;
  return Issue(call);
}

CUresult GraphWalk::InPieces() {
  ++ProcessCounters().graphs_cut;
  const bool recording = Gate().Has(LaunchGate::kRecording);
  CUresult result = CUDA_SUCCESS;
  while (result == CUDA_SUCCESS && begun_ < steps_.size()) {
    if (begun_ == examined()) result = Examine();
    const Submission* next = At(begun_);
    const bool alone = next != nullptr && (recording || next->AwaitsTiming() ||
                                           next->readiness() != Readiness::kSettled);
    if (result == CUDA_SUCCESS && alone) result = Flush();
    if (result == CUDA_SUCCESS) result = Begin(!alone);
    if (result == CUDA_SUCCESS && alone) result = Flush();
  }
  return result == CUDA_SUCCESS ? Flush() : result;
}

}  // namespace forefetch
