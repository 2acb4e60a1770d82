#include "shim/runtime/submission.h"

#include <algorithm>

#include "base/counters.h"
#include "shim/runtime/guard.h"
#include "tracer/record/recorder.h"

namespace forefetch {

namespace {

// A copy may reach another device's memory without peer access having been enabled.
void Admit(Device& owner, CUcontext user) {
  CUdevice accessor = 0;
  {
    const ScopedContext context(user);
    if (context.result() != CUDA_SUCCESS || Cuda().CtxGetDevice(&accessor) != CUDA_SUCCESS) return;
  }
  int able = 0;
  if (accessor != owner.setup().device)
    Cuda().DeviceCanAccessPeer(&able, accessor, owner.setup().device);
  if (able != 0) owner.engine().AdmitPeer(accessor);
}

}  // namespace

CUresult EscapeAllocation(const AllocationTable::Entry& entry, CUcontext user) {
  if (entry.owner == nullptr) return CUDA_SUCCESS;
  const bool elsewhere = user != entry.owner->setup().context;
  const SpareCaptures spare;
  const ScopedContext context(entry.owner->setup().context);
  if (elsewhere && user != nullptr) Admit(*entry.owner, user);
  return entry.owner->engine().Escape(entry.allocation, elsewhere);
}

void Submission::AddArguments(const runtime::Launch& launch) {
  const SpareCaptures spare;
  const std::shared_ptr<const Kernel> kernel = process_.kernels().Find(launch.function);
  work_.kernel = kernel->key;
  work_.kernel_id = kernel->id;
  if (ScanArguments(*kernel, launch, process_.allocations(), mentions_) ||
      process_.engine() != EngineKind::kPinned) {
    return;
  }
  FOREFETCH_WARN_ONCE("cannot read a kernel's arguments, so present allocations will not stream");
  for (const AllocationTable::Entry& entry : process_.allocations().All())
    EscapeAllocation(entry, ContextOf(stream_));
}

void Submission::AddRange(CUdeviceptr address, Bytes length) {
  if (const std::optional<AllocationTable::Entry> entry = process_.allocations().Find(address)) {
    mentions_.push_back({*entry, address - entry->allocation.address, length});
  }
}

CUresult Submission::EscapeAll() {
  for (const Mention& mention : mentions_) {
    const CUresult result = EscapeAllocation(mention.entry, ContextOf(stream_));
    if (result != CUDA_SUCCESS) return result;
  }
  return CUDA_SUCCESS;
}

CUresult Submission::GatherNeeds() {
  const bool faults_are_safe = process_.engine() == EngineKind::kManaged;
  for (const Mention& mention : mentions_) {
    Device* owner = mention.entry.owner;
    if (owner == nullptr || (mention.doubtful && faults_are_safe)) continue;
    if (owner != device_) {
      const CUresult result = EscapeAllocation(mention.entry, ContextOf(stream_));
      if (result != CUDA_SUCCESS) return result;
      continue;
    }
    const auto add = [&](const Granularity::Piece& piece) {
      if (mention.length <= piece.size && std::ranges::count(needs_, piece.unit, &Need::unit) > 0)
        return;
      needs_.push_back({piece.unit, piece.size, mention.doubtful});
    };
    owner->granularity().ForEachPiece(mention.entry.allocation.identity, mention.offset,
                                      mention.length, add);
  }
  return CUDA_SUCCESS;
}

CUresult Submission::Begin() {
  const SpareCaptures spare;
  if (Gate().Has(LaunchGate::kCapturing) && IsCapturing(stream_).value_or(true)) return EscapeAll();

  const std::uint64_t began_ns = tracer::Now();
  work_.index = process_.next_launch();
  work_.stream = stream_;
  device_ = process_.FindCurrentDevice();
  // Unlike a kernel, a copy may be given another context's stream.
  if (device_ != nullptr && kind_ != tracer::LaunchKind::kKernel &&
      ContextOf(stream_) != device_->setup().context) {
    device_ = nullptr;
  }
  CUresult result = GatherNeeds();
  if (result == CUDA_SUCCESS && device_ != nullptr) {
    DeviceEngine& engine = device_->engine();
    piloted_ = !process_.options().no_replay;
    const auto unplanned = std::ranges::stable_partition(
        needs_, [&](const Need& need) { return engine.Plannable(need.unit); });
    work_.tick =
        piloted_ ? device_->pilot().BeforeLaunch(work_.kernel, {needs_.begin(), unplanned.begin()})
                 : static_cast<Tick>(work_.index);
    work_.index = process_.NewLaunchIndex();
    work_.needs = needs_;
    result = engine.Acquire(work_);
  } else {
    work_.index = process_.NewLaunchIndex();
  }
  if (result != CUDA_SUCCESS) {
    device_ = nullptr;
    return result;
  }
  const std::uint64_t stall_ns = Minus(tracer::Now(), began_ns);
  ProcessCounters().stall_ns += stall_ns;
  if (tracer::Recording()) Record(began_ns, stall_ns);
  return CUDA_SUCCESS;
}

void Submission::End() noexcept {
  if (device_ == nullptr) return;
  Attempt([&] {
    const SpareCaptures spare;
    device_->engine().Release(work_);
    if (piloted_) device_->pilot().AfterLaunch(work_.tick);
  });
}

void Submission::Record(std::uint64_t began_ns, std::uint64_t stall_ns) const {
  absl::InlinedVector<tracer::Use, 8> uses;
  for (const Mention& mention : mentions_) {
    uses.push_back({mention.entry.allocation.id, mention.offset, mention.length, mention.doubtful});
  }
  CUdevice ordinal = 0;
  Cuda().CtxGetDevice(&ordinal);
  tracer::Record(
      tracer::Launch{began_ns, work_.index, ordinal, kind_, work_.kernel_id, stall_ns, uses});
}

}  // namespace forefetch
