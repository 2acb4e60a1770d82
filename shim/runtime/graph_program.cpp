#include "shim/runtime/graph_program.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/counters.h"
#include "shim/runtime/graph_walk.h"
#include "shim/runtime/guard.h"

namespace forefetch {
namespace {

constexpr absl::Duration kLongestWaitForPieces = absl::Seconds(30);

}  // namespace

GraphProgram::GraphProgram(Process& process)
    : process_(process), context_(ContextOf(CU_STREAM_LEGACY)) {}

graphs::Reader GraphProgram::MakeReader() const {
  return graphs::Reader({std::bind_front(&KernelTable::Find, &process_.kernels()),
                         std::bind_front(&GraphTable::BodiesOf, &process_.graphs()), context_});
}

CUresult GraphProgram::Hold(const graphs::Step& step, Holdings& holdings, Lease& for_call) {
  const std::unique_ptr<Submission> submission = Describe(process_, step, CU_STREAM_LEGACY);
  if (submission == nullptr) return CUDA_SUCCESS;
  if (obstacle_) return submission->KeepAll(holdings.lease, step.kernel() == nullptr);
  for (const Mention& mention : submission->mentions())
    holdings.lease.AddForGraph(mention.entry, mention.extent);
  if (step.kernel() != nullptr) return CUDA_SUCCESS;
  const CUresult result = submission->KeepAll(for_call);
  for (const Mention& mention : submission->mentions()) {
    const std::shared_ptr<Device>& owner = mention.entry.owner;
    const Span span{mention.entry.region.id, mention.extent};
    if (!owner) continue;
    DeviceEngine& engine = owner->engine();
    holdings.bindings.push_back({owner, span, engine.Remappings(span)});
    holdings.far |= process_.engine() == EngineKind::kPinned &&
                    engine.Assess(std::array{Access{span, span.range}}) == Readiness::kAbsent;
  }
  return result;
}

CUresult GraphProgram::HoldAll(graphs::Outline& outline, AllHoldings& all, Lease& for_call) {
  CUresult result = CUDA_SUCCESS;
  graphs::ForEachNode(outline, [&](const graphs::Node& node) {
    mutex_.AssertHeld();
    if (result == CUDA_SUCCESS) result = Hold(node.step, all[node.handle], for_call);
  });
  return result;
}

CUresult GraphProgram::Surrender(const graphs::Obstacle& obstacle) {
  const bool first = !obstacle_;
  if (first) obstacle_ = obstacle;
  if (obstacle.hides_addresses) {
    obstacle_ = obstacle;
    Submission everything(process_, tracer::LaunchKind::kGraph, CU_STREAM_LEGACY,
                          Submission::Purpose::kCall);
    everything.AddEverything();
    Lease lease;
    if (const CUresult result = everything.KeepAll(lease); result != CUDA_SUCCESS) return result;
    on_everything_ = std::move(lease);
  }
  if (!first) return CUDA_SUCCESS;
  ++ProcessCounters().graphs_leased;
  Lease unused;
  return HoldAll(outline_, holdings_, unused);
}

void GraphProgram::Index() {
  steps_.clear();
  bindings_.reset();
  slices_.Clear();
}

bool GraphProgram::Outdated() {
  if (!bindings_) {
    bindings_.emplace();
    absl::flat_hash_set<std::tuple<CUdeviceptr, Bytes, std::uint64_t>> listed;
    for (const auto& [handle, holdings] : holdings_) {
      for (const Binding& each : holdings.bindings) {
        if (listed.emplace(each.span.range.address, each.span.range.size, each.remappings).second)
          bindings_->push_back(each);
      }
    }
  }
  outdated_ = outdated_ || std::ranges::any_of(*bindings_, [](const Binding& binding) {
                const std::shared_ptr<Device> owner = binding.owner.lock();
                return owner && owner->engine().Remappings(binding.span) > binding.remappings;
              });
  return outdated_;
}

bool GraphProgram::AwaitPiecesLocked() {
  const SpareCaptures spare;
  return !ran_in_pieces_ || end_.Await(kLongestWaitForPieces) != Event::Progress::kPending;
}

bool GraphProgram::AwaitPieces() {
  const absl::MutexLock lock(&mutex_);
  return AwaitPiecesLocked();
}

bool GraphProgram::MayBeRefused(bool far) {
  const auto is_far = [](const auto& entry) { return entry.second.far; };
  return !obstacle_ && (Outdated() || far || std::ranges::any_of(holdings_, is_far));
}

CUresult GraphProgram::Instantiate(CUgraph graph, std::uint64_t flags, DriverCall call) {
  const absl::MutexLock lock(&mutex_);
  graphs::Reader reader = MakeReader();
  outline_ = reader.Read(graph);
  graphs::ForEachNode(outline_, [&](graphs::Node& node) {
    mutex_.AssertHeld();
    nodes_[node.handle] = &node;
  });
  obstacle_ = reader.obstacle();
  if (!obstacle_ && (flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) != 0)
    obstacle_ = {"can be launched from the device"};

  Lease for_call;
  CUresult result = HoldAll(outline_, holdings_, for_call);
  if (result == CUDA_SUCCESS) result = runtime::WithRoom([&] { return ThroughGate(call); });
  if (result != CUDA_SUCCESS || !obstacle_) return result;
  ++ProcessCounters().graphs_leased;
  // Only now, since a graph that the driver refuses is no reason to map everything.
  return Surrender(*obstacle_);
}

CUresult GraphProgram::Upload(DriverCall call) {
  const absl::MutexLock lock(&mutex_);
  // It only saves the first launch some time.
  if (!obstacle_ && Outdated()) return CUDA_SUCCESS;
  return runtime::WithRoom(call);
}

CUresult GraphProgram::Update(CUgraphNode child, CUgraph graph, DriverCall call,
                              runtime::WithdrawRefusal withdraw_refusal) {
  const absl::MutexLock lock(&mutex_);
  graphs::Outline* target = &outline_;
  if (child != nullptr) {
    const auto it = nodes_.find(child);
    target =
        it != nodes_.end() && it->second->inner.size() == 1 ? it->second->inner.data() : nullptr;
  }
  graphs::Reader reader = MakeReader();
  graphs::Outline next = reader.Read(graph);
  if (target == nullptr || !graphs::Inherit(next, *target)) {
    const CUresult result = call();
    return result == CUDA_SUCCESS ? Surrender({"was changed in an unknown way", true}) : result;
  }

  AllHoldings holdings;
  Lease for_call;
  if (const CUresult result = HoldAll(next, holdings, for_call); result != CUDA_SUCCESS)
    return result;
  AwaitPiecesLocked();
  const bool excused = MayBeRefused(
      std::ranges::any_of(holdings, [](const auto& entry) { return entry.second.far; }));
  if (const CUresult result = ThroughGate(call); result != CUDA_SUCCESS) {
    if (!excused || !withdraw_refusal(result)) return result;
    outdated_ = true;
  }
  *target = std::move(next);
  graphs::ForEachNode(*target, [&](graphs::Node& node) {
    mutex_.AssertHeld();
    nodes_[node.handle] = &node;
    holdings_[node.handle] = std::move(holdings[node.handle]);
  });
  Index();
  return reader.obstacle() ? Surrender(*reader.obstacle()) : CUDA_SUCCESS;
}

CUresult GraphProgram::Change(CUgraphNode handle, const graphs::Parameters& parameters,
                              DriverCall call) {
  const absl::MutexLock lock(&mutex_);
  const auto it = nodes_.find(handle);
  if (it == nodes_.end() || it->second->step.parameters().index() != parameters.index()) {
    const CUresult result = call();
    return result == CUDA_SUCCESS ? Surrender({"was changed in an unknown way", true}) : result;
  }
  graphs::Step& step = it->second->step;
  graphs::Reader reader = MakeReader();
  graphs::Step next = reader.MakeStep(parameters);
  next.attributes = step.attributes;

  Describe(process_, next, CU_STREAM_LEGACY, Submission::Purpose::kNewNode);
  Holdings holdings;
  Lease for_call;
  if (const CUresult result = Hold(next, holdings, for_call); result != CUDA_SUCCESS) return result;
  const bool bound = !holdings_[handle].bindings.empty();
  const bool excused = graphs::TransferOf(parameters) && MayBeRefused(holdings.far);
  if (const CUresult result = ThroughGate(call); result != CUDA_SUCCESS) {
    if (!excused || result != CUDA_ERROR_INVALID_VALUE) return result;
    outdated_ = true;
  }
  step = std::move(next);
  const bool rebinds = bound || !holdings.bindings.empty();
  holdings_[handle] = std::move(holdings);
  if (rebinds) bindings_.reset();
  slices_.Clear();
  return reader.obstacle() ? Surrender(*reader.obstacle()) : CUDA_SUCCESS;
}

CUresult GraphProgram::Enable(CUgraphNode handle, bool enabled, DriverCall call) {
  const absl::MutexLock lock(&mutex_);
  if (const CUresult result = call(); result != CUDA_SUCCESS) return result;
  const auto it = nodes_.find(handle);
  if (it == nodes_.end()) return Surrender({"was changed in an unknown way", true});
  if (std::exchange(it->second->enabled, enabled) != enabled) Index();
  return CUDA_SUCCESS;
}

std::optional<CUresult> GraphProgram::Launch(CUstream stream, DriverCall call) {
  if (Gate().Has(LaunchGate::kCapturing) && IsCapturing(stream).value_or(true)) return std::nullopt;
  const absl::MutexLock lock(&mutex_);
  if (Gate().Has(LaunchGate::kFirstLaunch)) process_.NoteKernelSeen();
  // Its nodes run in the graph's context, and the calls for them would run in the stream's.
  if (!obstacle_ && ContextOf(stream) != context_) {
    if (const CUresult result = Surrender({"spans several contexts"}); result != CUDA_SUCCESS)
      return result;
  }
  // The driver orders the launches of one executable, on whichever streams.
  const auto follow = [&] {
    mutex_.AssertHeld();
    const SpareCaptures spare;
    return end_.HoldBack(stream);
  };
  if (ran_in_pieces_) {
    if (const CUresult result = follow(); result != CUDA_SUCCESS) return result;
  }
  if (obstacle_) {
    if (Gate().Has(LaunchGate::kPressure) && !std::exchange(explained_, true)) {
      AddNote(absl::StrCat("a CUDA graph ", obstacle_->reason,
                           ", so it ran whole, and what it uses was not streamed"));
    }
    return std::nullopt;
  }

  std::optional<CUresult> result;
  if (Gate().TryEnter()) {
    if (!Outdated()) result = call();
    Gate().Leave();
  }
  if (result && *result != CUDA_ERROR_OUT_OF_MEMORY) {
    ProcessCounters().launches.fetch_add(1, std::memory_order_relaxed);
    ran_in_pieces_ = false;
  } else {
    if (steps_.empty()) {
      graphs::ForEachNode(outline_, [&](const graphs::Node& node) {
        mutex_.AssertHeld();
        if (node.enabled && !node.step.empty()) steps_.push_back(&node.step);
      });
    }
    const ScopedContext current(context_);
    GraphWalk walk(process_, steps_, slices_, stream);
    result = walk.Whole(call, [&] {
      mutex_.AssertHeld();
      return !Outdated();
    });
    const bool again = std::exchange(ran_in_pieces_, !result);
    if (!result && !again) result = follow();
    if (ran_in_pieces_ && result.value_or(CUDA_SUCCESS) == CUDA_SUCCESS) result = walk.InPieces();
  }
  const SpareCaptures spare;
  end_ = Event::Record(stream);
  // Without the event, only this orders it before the next launch.
  if (!end_.recorded()) {
    end_ = Event();
    Cuda().StreamSynchronize(stream);
  }
  return result;
}

}  // namespace forefetch
