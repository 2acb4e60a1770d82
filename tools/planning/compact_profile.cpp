#include "tools/planning/compact_profile.h"

#include <algorithm>
#include <filesystem>

#include "absl/container/flat_hash_set.h"
#include "tools/common/files.h"
#include "tracer/format/profile_path.h"
#include "tracer/format/profile_writer.h"

namespace forefetch {
namespace {

// Passes on the events that describe the loop. Its launches get the uses that faults revealed.
class LoopFilter {
 public:
  LoopFilter(const Scenario& scenario, tracer::ProfileWriter& writer)
      : scenario_(scenario), writer_(writer) {
    for (Tick tick = 0; tick < scenario.forecaster().loop().cycle.length; ++tick) {
      const RecordedDevice::Launch& launch = scenario.LaunchAt(tick);
      ticks_[launch.index] = tick;
      kernels_.insert(launch.kernel);
    }
  }

  void operator()(const tracer::Allocation& event) {
    if (event.device != scenario_.ordinal() || event.program_managed || event.size == 0) return;
    Keep(allocations_.insert(event.id).second, event);
  }
  void operator()(const tracer::Free& event) { Keep(allocations_.contains(event.id), event); }
  // Like an allocation, a tensor is known by its rank among the live ones of its size, which
  // depends on every one before it.
  void operator()(const tracer::Tensor& event) {
    Keep(allocations_.contains(event.allocation), event);
  }
  void operator()(const tracer::TensorFree& event) {
    Keep(allocations_.contains(event.allocation), event);
  }
  void operator()(const tracer::Sample& event) {
    Keep(allocations_.contains(event.allocation), event);
  }
  void operator()(const tracer::KernelName& event) { Keep(kernels_.contains(event.id), event); }
  void operator()(tracer::KernelRun run) {
    const auto tick = ticks_.find(run.launch);
    if (tick == ticks_.end()) return;
    // CUPTI's names are left out, so the run goes by its launch's.
    run.kernel = scenario_.LaunchAt(tick->second).kernel;
    writer_.Add(run);
  }
  void operator()(const tracer::Copy& event) { Keep(ticks_.contains(event.launch), event); }
  void operator()(const tracer::Link& event) { Keep(event.device == scenario_.ordinal(), event); }
  void operator()(const tracer::Coverage& event) {
    Keep(event.source == tracer::Source::kLaunches || event.source == tracer::Source::kGpuTimes,
         event);
  }
  void operator()(tracer::Launch launch) {
    const auto tick = ticks_.find(launch.index);
    if (tick == ticks_.end()) return;
    std::vector<tracer::Use> uses;
    const Cycle& cycle = scenario_.forecaster().loop().cycle;
    for (const Use& use : std::ranges::equal_range(cycle.uses, tick->second, {}, &Use::tick)) {
      if (!use.touches_memory()) continue;
      const RecordedDevice::Origin origin = scenario_.device().OriginOf(use.unit);
      uses.push_back({origin.allocation, origin.offset, 0, use.evidence == Evidence::kDoubtful,
                      use.evidence == Evidence::kFault || use.evidence == Evidence::kImplied});
    }
    launch.uses = uses;
    writer_.Add(launch);
  }
  void operator()(const auto& /*event*/) {}

 private:
  void Keep(bool wanted, const tracer::Event& event) {
    if (wanted) writer_.Add(event);
  }

  const Scenario& scenario_;
  tracer::ProfileWriter& writer_;
  absl::flat_hash_map<tracer::LaunchIndex, Tick> ticks_;
  absl::flat_hash_set<tracer::KernelId> kernels_;
  absl::flat_hash_set<tracer::AllocationId> allocations_;
};

// Of profiles, only an earlier plan may be replaced, and not while it is being read.
bool MayReplace(const std::string& output, const std::string& input) {
  if (!tracer::IsProfile(output)) return true;
  const auto existing = tracer::ProfileReader::Open(output);
  std::error_code ignored;
  return existing.ok() && (*existing)->metadata().plan &&
         !std::filesystem::equivalent(output, input, ignored);
}

}  // namespace

absl::Status WriteCompactProfile(const Scenario& scenario, const Plan& plan, Bytes budget,
                                 const std::string& path) {
  const auto reader = tracer::ProfileReader::Open(scenario.path());
  if (!reader.ok()) return reader.status();
  if (!MayReplace(path, scenario.path())) return WouldOverwriteProfile(path);
  tracer::Metadata metadata = scenario.run().metadata;
  metadata.plan = true;
  metadata.engine = scenario.engine();
  metadata.gpu_budget = budget;
  const auto writer = tracer::ProfileWriter::Create(path, metadata);
  if (!writer.ok()) return writer.status();

  LoopFilter filter(scenario, **writer);
  const auto summary = ReadWithProgress(
      **reader, "Reading", [&](const tracer::Event& event) { std::visit(filter, event); });
  if (!summary.ok()) return summary.status();
  for (const Plan::Unit& unit : plan.units) {
    if (unit.placement != Placement::kFar) continue;
    const RecordedDevice::Origin origin = scenario.device().OriginOf(unit.id);
    (*writer)->Add(
        tracer::FarCost{origin.allocation, static_cast<std::uint64_t>(unit.far_ns), origin.offset});
  }
  return (*writer)->Finish();
}

}  // namespace forefetch
