#include "tools/analysis/analysis.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/units.h"
#include "tools/common/names.h"

namespace forefetch {
namespace {

using tracer::kHost;
using tracer::kNoAllocation;
using tracer::kNoKernel;
using tracer::kNoLaunch;
using tracer::Source;

constexpr std::size_t kMaxTimelines = 8;
constexpr std::size_t kMaxLabelShown = 200;
constexpr Bytes kBlockBytes = MiB(2);
constexpr const char* kCopies = "(copies and memsets)";

std::uint64_t Elapsed(std::uint64_t start_ns, std::uint64_t end_ns) {
  return std::max(start_ns, end_ns) - start_ns;
}

// A planned transfer runs beside kernels that have nothing to do with it, so it is charged to the
// kernel that makes most of its allocation's uses, found by Boyer and Moore's majority vote.
struct Consumer {
  tracer::KernelId kernel = kNoKernel;
  std::uint64_t lead = 0;
  std::uint64_t bytes_to_gpu = 0;
  std::uint64_t bytes_to_host = 0;

  void Vote(tracer::KernelId user) {
    if (lead == 0) kernel = user;
    lead = kernel == user ? lead + 1 : lead - 1;
  }
};

// The second pass over one profile.
class Pass {
 public:
  Pass(Analysis& analysis, const ProfileIndex& index, Timeline& timeline)
      : analysis_(analysis),
        index_(index),
        timeline_(timeline),
        process_(analysis.processes.size() - 1),
        spans_(index),
        // CUPTI sees an engine's transfers too, and each must be counted once.
        moves_are_migrations_(index.metadata().engine == "managed" &&
                              index.Recorded(Source::kFaults)),
        moves_are_copies_(index.metadata().engine == "pinned" && index.has_moves()) {}

  template <typename T>
  void On(const T& /*other*/) {}

  void On(const tracer::Launch& launch) {
    const Tally tally{.launches = 1, .stall_ns = launch.stall_ns};
    Count(launch.index, launch.time_ns, tally);
    const bool kernel = launch.kind == tracer::LaunchKind::kKernel;
    const bool graph = launch.kind == tracer::LaunchKind::kGraph;
    if (!kernel) {
      KernelRow(graph ? "(graph launches)" : kCopies).tally += tally;
      return;
    }
    KernelRow(NameOfKernel(launch.kernel)).tally += tally;
    for (const tracer::Use& use : launch.uses) {
      if (Consumer* consumer = use.doubtful ? nullptr : ConsumerOf(use.allocation))
        consumer->Vote(launch.kernel);
    }
  }

  void On(const tracer::KernelRun& run) {
    const Tally tally{.kernel_runs = 1, .gpu_ns = Elapsed(run.time_ns, run.end_ns)};
    Count(run.launch, run.time_ns, tally);
    Analysis::Kernel& row = KernelRow(NameOfKernel(run.kernel));
    row.tally += tally;
    row.shortest_ns = std::min(row.shortest_ns, tally.gpu_ns);
    row.longest_ns = std::max(row.longest_ns, tally.gpu_ns);
    timeline_.AddKernel(run.time_ns, run.end_ns);
  }

  void On(const tracer::Copy& copy) {
    if (copy.memset || (moves_are_copies_ && copy.launch == kNoLaunch)) return;
    Transfer({copy.source, copy.destination, "copy", Flows::kByCupti}, copy.bytes, copy.time_ns,
             copy.end_ns);
  }

  void On(const tracer::GpuFault& fault) {
    const Tally tally{.gpu_faults = fault.groups};
    Count(fault.culprit.launch, fault.time_ns, tally);
    KernelRow(fault.culprit).tally += tally;
    Fault(fault.address, fault.place, fault.time_ns, tally);
  }

  void On(const tracer::CpuFault& fault) {
    const Tally tally{.cpu_faults = 1};
    Count(kNoLaunch, fault.time_ns, tally);
    Fault(fault.address, fault.place, fault.time_ns, tally);
  }

  void On(const tracer::Migration& migration) {
    const bool to_host = migration.destination == kHost;
    const Tally tally = Paged(to_host, migration.place, migration.bytes);
    Count(migration.culprit.launch, migration.time_ns, tally);
    if (migration.culprit.launch != kNoLaunch || migration.culprit.kernel != kNoKernel) {
      KernelRow(migration.culprit).tally += tally;
    } else if (migration.cause == tracer::MigrationCause::kPrefetch) {
      ChargeConsumer(migration.place.allocation, tally);
    }
    Transfer({migration.source, migration.destination, NameOf(migration.cause), Flows::kByCupti},
             migration.bytes, migration.time_ns, migration.end_ns);
    timeline_.Mark(to_host ? Timeline::kToHost : Timeline::kToGpu, migration.address,
                   migration.bytes, migration.time_ns);
    if (to_host != (migration.source == kHost)) {
      timeline_.AddMigrated(static_cast<double>(migration.bytes) * (to_host ? -1 : 1),
                            migration.time_ns);
    }
  }

  void On(const tracer::Move& move) {
    if (move.clean) analysis_.bytes_found_clean += move.bytes;
    if (moves_are_migrations_) return;
    const bool to_host = move.direction == tracer::Direction::kToHost;
    Mark(to_host ? Timeline::kToHost : Timeline::kToGpu, {move.allocation, move.offset}, move.bytes,
         move.time_ns);
    if (move.clean) return;
    const Tally tally = Paged(to_host, {move.allocation, move.offset}, move.bytes);
    Count(kNoLaunch, move.time_ns, tally);
    ChargeConsumer(move.allocation, tally);
    Transfer({to_host ? move.device : kHost, to_host ? kHost : move.device, NameOf(move.cause),
              Flows::kByEngine},
             move.bytes, move.time_ns, move.end_ns);
  }

  void On(const tracer::Miss& miss) {
    // Its bytes are counted with a Move, and its stall with its Launch.
    const Tally tally{.misses = 1};
    Count(miss.launch, miss.time_ns, tally);
    KernelRow(tracer::Culprit{miss.launch, miss.kernel}).tally += tally;
    AllocationRow(miss.allocation).tally += tally;
    Mark(Timeline::kFault, {miss.allocation, 0}, miss.bytes, miss.time_ns);
  }

  void On(const tracer::NcclCall& call) { flows_.Add(call); }

  void On(const tracer::Thrashing& /*event*/) { ++analysis_.thrashing; }
  void On(const tracer::Throttling& /*event*/) { ++analysis_.throttling; }
  void On(const tracer::RemoteMap& /*event*/) { ++analysis_.remote_maps; }
  void On(const tracer::Residency& sample) { timeline_.SetResidency(sample); }

  void Finish() {
    for (const auto& [id, consumer] : consumers_) {
      if (consumer.bytes_to_gpu == 0 && consumer.bytes_to_host == 0) continue;
      KernelRow(tracer::Culprit{kNoLaunch, consumer.kernel}).tally +=
          {.bytes_to_gpu = consumer.bytes_to_gpu, .bytes_to_host = consumer.bytes_to_host};
    }
    spans_.Finish();
    MergeSteps();
    for (const Span& range : index_.ranges()) {
      Analysis::Period& row = RowOf(analysis_.ranges, range.name, kOthers);
      ++row.count;
      row.duration_ns += Elapsed(range.start_ns, range.end_ns);
      row.tally += spans_.Of(range);
    }
    analysis_.traffic.Merge(flows_, index_.metadata(), analysis_.processes.back().name);
  }

 private:
  void Count(tracer::LaunchIndex launch, std::uint64_t time_ns, const Tally& tally) {
    analysis_.total += tally;
    spans_.Add(launch, time_ns, tally);
  }

  std::string_view NameOfKernel(tracer::KernelId id) const {
    const std::string_view name = index_.KernelName(id);
    return name.empty() ? "(unnamed kernel)" : name;
  }

  Analysis::Kernel& KernelRow(std::string_view name) {
    return RowOf(analysis_.kernels, name, kOthers);
  }

  Analysis::Kernel& KernelRow(tracer::Culprit culprit) {
    if (culprit.kernel != kNoKernel) return KernelRow(NameOfKernel(culprit.kernel));
    return KernelRow(culprit.launch != kNoLaunch ? kCopies : "(not attributed)");
  }

  Consumer* ConsumerOf(tracer::AllocationId id) {
    return index_.FindAllocation(id) == nullptr ? nullptr : &consumers_[id];
  }

  void ChargeConsumer(tracer::AllocationId id, const Tally& tally) {
    Consumer* known = ConsumerOf(id);
    Consumer& consumer = known != nullptr ? *known : consumers_[kNoAllocation];
    consumer.bytes_to_gpu += tally.bytes_to_gpu;
    consumer.bytes_to_host += tally.bytes_to_host;
  }

  // The row for an id or an address, made by `describe` the first time.
  template <typename Describe>
  Analysis::Memory& MemoryRow(absl::flat_hash_map<Analysis::MemoryKey, Analysis::Memory>& table,
                              std::uint64_t id, Describe describe) {
    if (table.size() >= kMaxRows && !table.contains({process_, id})) id = kNoAllocation;
    const auto [row, added] = table.try_emplace({process_, id});
    if (added) {
      row->second = id == kNoAllocation ? Analysis::Memory{.label = kOthers} : describe();
      row->second.process = process_;
    }
    return row->second;
  }

  Analysis::Memory& AllocationRow(tracer::AllocationId id) {
    const ProfileIndex::Extent* extent = index_.FindAllocation(id);
    return MemoryRow(analysis_.allocations, extent == nullptr ? kNoAllocation : id, [&] {
      Analysis::Memory row{.place = {id, 0}, .address = extent->address, .size = extent->size};
      const ProfileIndex::Labels* labels = index_.LabelsOf(id);
      if (labels == nullptr || labels->entries().empty()) return row;
      row.label = CleanText(labels->entries().begin()->second.value, kMaxLabelShown);
      const std::size_t more = labels->entries().size() - 1;
      if (more > 0) absl::StrAppend(&row.label, " and ", more, " more");
      return row;
    });
  }

  void Fault(std::uint64_t address, tracer::Place place, std::uint64_t time_ns,
             const Tally& tally) {
    AllocationRow(place.allocation).tally += tally;
    const std::string_view label = index_.LabelAt(place);
    if (!label.empty()) RowOf(analysis_.labels, label, kOthers) += tally;
    MemoryRow(analysis_.fault_blocks, RoundDown(address, kBlockBytes), [&] {
      return Analysis::Memory{
          .place = place, .address = address, .label = CleanText(label, kMaxLabelShown)};
    }).tally += tally;
    timeline_.Mark(Timeline::kFault, address, 1, time_ns);
  }

  // Charges paged bytes to their allocation and labels.
  Tally Paged(bool to_host, tracer::Place place, std::uint64_t bytes) {
    const auto tally = [to_host](std::uint64_t part) {
      return to_host ? Tally{.bytes_to_host = part} : Tally{.bytes_to_gpu = part};
    };
    AllocationRow(place.allocation).tally += tally(bytes);
    if (const ProfileIndex::Labels* labels = index_.LabelsOf(place.allocation)) {
      labels->ForEachOverlap(place.offset, bytes, [&](const std::string& text, std::uint64_t part) {
        RowOf(analysis_.labels, text, kOthers) += tally(part);
      });
    }
    return tally(bytes);
  }

  void Mark(Timeline::Layer layer, tracer::Place place, std::uint64_t bytes,
            std::uint64_t time_ns) {
    if (const ProfileIndex::Extent* extent = index_.FindAllocation(place.allocation)) {
      timeline_.Mark(layer, extent->address + place.offset, bytes, time_ns);
    }
  }

  void Transfer(const Flows::Route& route, std::uint64_t bytes, std::uint64_t start_ns,
                std::uint64_t end_ns) {
    flows_.Add(route, bytes);
    const bool to_host = route.to == kHost;
    if (to_host != (route.from == kHost)) {
      timeline_.AddTransfer(to_host ? Timeline::kToHost : Timeline::kToGpu, bytes, start_ns,
                            end_ns);
    }
  }

  void MergeSteps() {
    const bool from_ranges = index_.steps().empty();
    if (analysis_.steps_are_ranges && !from_ranges) analysis_.steps.clear();
    if (analysis_.steps.empty()) analysis_.steps_are_ranges = from_ranges;
    if (analysis_.steps_are_ranges != from_ranges) return;
    std::size_t position = 0;
    for (const Span& span : from_ranges ? index_.ranges() : index_.steps()) {
      if (!span.outermost) continue;
      if (position == analysis_.steps.size()) analysis_.steps.push_back({.name = span.name});
      Analysis::Period& row = analysis_.steps[position++];
      row.duration_ns = std::max(row.duration_ns, Elapsed(span.start_ns, span.end_ns));
      row.tally += spans_.Of(span);
    }
  }

  Analysis& analysis_;
  const ProfileIndex& index_;
  Timeline& timeline_;
  std::size_t process_;
  SpanSums spans_;
  bool moves_are_migrations_;
  bool moves_are_copies_;
  Flows flows_;
  absl::flat_hash_map<tracer::AllocationId, Consumer> consumers_;
};

}  // namespace

absl::Status Analysis::Add(const std::string& path) {
  const absl::StatusOr<ProfileIndex> index = ProfileIndex::Build(path);
  if (!index.ok()) return index.status();
  const tracer::Metadata& metadata = index->metadata();
  const std::string name = metadata.rank >= 0 ? absl::StrCat("rank ", metadata.rank)
                                              : absl::StrCat("pid ", metadata.pid);
  processes.push_back(
      {path, name, metadata, index->summary(), index->duration_ns(), index->allocations().size()});
  warnings.insert(warnings.end(), index->warnings().begin(), index->warnings().end());

  Timeline timeline(*index, name);
  timeline.has_kernels = index->Recorded(Source::kGpuTimes);
  timeline.has_residency = index->Recorded(Source::kMoves) || index->Recorded(Source::kFaults);
  timeline.has_link = timeline.has_residency || timeline.has_kernels;
  Pass pass(*this, *index, timeline);
  absl::Status status = index->Read("Summing", [&pass](const tracer::Event& event) {
    std::visit([&pass](const auto& concrete) { pass.On(concrete); }, event);
  });
  pass.Finish();
  if (timelines.size() < kMaxTimelines) timelines.push_back(std::move(timeline));
  return status;
}

bool Analysis::Recorded(Source source) const {
  return std::ranges::any_of(
      processes, [source](const Process& process) { return process.summary.Of(source).recorded; });
}

}  // namespace forefetch
