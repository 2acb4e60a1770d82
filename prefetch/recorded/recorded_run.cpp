#include "prefetch/recorded/recorded_run.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "prefetch/recorded/recorded_packing.h"

namespace forefetch {
namespace {

constexpr std::size_t kMostUses = 8 * RecordedRun::kMostLaunches;
constexpr Bytes kLargestAllocation = GiB(1024);
constexpr Bytes kMostNameBytes = MiB(256);

struct GpuRun {
  double ns = 0;
  std::uint64_t end_ns = 0;
};

// Tells a program's own time from its waits for the GPU, in a synchronise or on a full queue.
// Neither is recorded, but a long pause in which earlier work ends is taken for one.
class HostClock {
 public:
  RecordedDevice::Launch Next(const tracer::Launch& launch, const GpuRun& run) {
    RecordedDevice::Launch timed{launch.index, launch.kind, launch.kernel, run.ns};
    std::uint64_t began = finished_.empty() ? launch.time_ns : std::min(resumed_, launch.time_ns);
    const auto running = std::ranges::upper_bound(finished_, launch.time_ns);
    if (running != finished_.begin() && *(running - 1) > began + kShortestWaitNs) {
      began = *(running - 1);
      timed.waits_for = finished_.end() - running + 1;
    }
    timed.host_ns = static_cast<double>(launch.time_ns - began);
    resumed_ = launch.time_ns + launch.stall_ns;
    finished_.push_back(std::max(run.end_ns, finished_.empty() ? 0 : finished_.back()));
    return timed;
  }

 private:
  static constexpr std::uint64_t kShortestWaitNs = 100'000;

  std::uint64_t resumed_ = 0;            // When forefetch let the latest launch go.
  std::vector<std::uint64_t> finished_;  // When each launch, and all before it, had run.
};

// Gathers events in whatever order the file has them, then puts them on each device's clock.
class Gatherer {
 public:
  Gatherer(RecordedRun& run, const Granularity& granularity)
      : run_(run), granularity_(granularity) {}

  void operator()(const tracer::Allocation& event) {
    if (event.program_managed || event.size == 0) return;
    largest_ = std::max<Bytes>(largest_, event.size);
    if (allocations_.size() < kMostUses &&
        allocations_.try_emplace(event.id, Known{event}).second) {
      lifetimes_.push_back({event.time_ns, event.id, false});
    }
  }
  void operator()(const tracer::Free& event) {
    if (allocations_.contains(event.id) && lifetimes_.size() < 2 * kMostUses) {
      lifetimes_.push_back({event.time_ns, event.id, true});
    }
  }
  void operator()(const tracer::Tensor& event) {
    if (carvings_.size() >= kMostUses) return;
    Carving& carving = carvings_[event.allocation];
    carving = {std::max<Bytes>(carving.latest_start, event.offset),
               std::min<Bytes>(carving.earliest_end, event.offset + event.size)};
  }
  void operator()(const tracer::KernelName& event) {
    name_bytes_ += event.name.size() + sizeof(std::string);
    if (name_bytes_ <= kMostNameBytes) run_.kernel_names[event.id] = event.name;
  }
  void operator()(const tracer::Launch& event) {
    if (launches_.size() >= RecordedRun::kMostLaunches || touches_.size() >= kMostUses) return;
    launches_.push_back(event);
    launches_.back().uses = {};
    for (const tracer::Use& use : event.uses) touches_.push_back({event.index, use});
  }
  void operator()(const tracer::GpuFault& event) { Faulted(event.culprit, event.place, 1); }
  void operator()(const tracer::Migration& event) {
    if (event.destination != tracer::kHost &&
        (event.cause == tracer::MigrationCause::kDemand ||
         event.cause == tracer::MigrationCause::kDriverPrefetch)) {
      Faulted(event.culprit, event.place, event.bytes);
    }
  }
  void operator()(const tracer::KernelRun& event) {
    Timed(event.launch, event.time_ns, event.end_ns);
  }
  void operator()(const tracer::Copy& event) { Timed(event.launch, event.time_ns, event.end_ns); }
  void operator()(const tracer::FarCost& event) {
    far_costs_[{event.allocation, event.offset}] = event.cycle_ns;
  }
  void operator()(const tracer::Link& event) {
    RecordedDevice& device = run_.devices[event.device];
    device.link_bytes_per_ns = static_cast<double>(event.to_gpu) / 1e9;
    device.unpack_bytes_per_ns = static_cast<double>(event.unpack) / 1e9;
  }
  void operator()(const tracer::Sample& event) {
    if (samples_.size() < RecordedRun::kMostLaunches) samples_.push_back(event);
  }
  void operator()(const tracer::Move& event) {
    if (event.direction != tracer::Direction::kToHost || event.cause != tracer::MoveCause::kPlan)
      return;
    if (event.packed && !event.clean) return;  // Only its copy has moved.
    // A segment's first departure is written back whether or not it changed.
    if (!allocations_.contains(event.allocation) || have_left_.size() >= kMostUses ||
        have_left_.emplace(event.allocation, event.offset).second) {
      return;
    }
    auto& [dirty, all] = departures_[event.device];
    dirty += event.clean ? 0 : static_cast<double>(event.bytes);
    all += static_cast<double>(event.bytes);
  }
  void operator()(const auto& /*event*/) {}

  Bytes largest_allocation() const { return largest_; }

  void Finish(Reading reading) {
    run_.has_tensors = !carvings_.empty();
    if (reading.guess_tensors && !run_.has_tensors) GuessTensors();
    NumberLaunches();
    NameAllocations();
    AddUses(reading.signatures);
    for (auto& [ordinal, device] : run_.devices)
      device.packables = SampledPackables(device, samples_, granularity_);
    for (const auto& [device, bytes] : departures_) {
      if (bytes.second > 0) run_.devices[device].dirty_share = bytes.first / bytes.second;
    }
  }

 private:
  struct Known {
    tracer::Allocation event;
    Identity identity{};
    std::size_t position = 0;
    bool freed = false;
  };
  // Among an allocation's tensors.
  struct Carving {
    Bytes latest_start = 0;
    Bytes earliest_end = std::numeric_limits<Bytes>::max();
  };
  struct Lifetime {
    std::uint64_t time_ns;
    tracer::AllocationId id;
    bool ends;

    auto operator<=>(const Lifetime&) const = default;
  };
  struct Touch {
    tracer::LaunchIndex launch;
    tracer::Use use;
  };

  void Faulted(const tracer::Culprit& culprit, const tracer::Place& place, Bytes length) {
    if (culprit.launch == tracer::kNoLaunch || touches_.size() >= kMostUses) return;
    if (!touches_.empty()) {
      const Touch& last = touches_.back();
      const Bytes page = Granularity::kPage;
      if (last.launch == culprit.launch && last.use.allocation == place.allocation &&
          last.use.offset / page == place.offset / page && length <= page) {
        return;
      }
    }
    touches_.push_back({culprit.launch, {place.allocation, place.offset, length, false, true}});
  }

  void Timed(tracer::LaunchIndex launch, std::uint64_t start, std::uint64_t end) {
    if (launch == tracer::kNoLaunch || end < start ||
        runs_.size() >= 2 * RecordedRun::kMostLaunches) {
      return;
    }
    GpuRun& run = runs_[launch];
    run.ns += static_cast<double>(end - start);
    run.end_ns = std::max(run.end_ns, end);
  }

  void NumberLaunches() {
    std::ranges::stable_sort(launches_, {}, &tracer::Launch::index);
    absl::flat_hash_map<tracer::Processor, HostClock> clocks;
    for (const tracer::Launch& launch : launches_) {
      std::vector<std::uint64_t>& times = launch_times_[launch.device];
      ticks_[launch.index] = std::ssize(times);
      times.push_back(launch.time_ns);
      run_.devices[launch.device].launches.push_back(
          clocks[launch.device].Next(launch, runs_[launch.index]));
    }
  }

  // In a bulky allocation, takes each named address to begin a tensor that ends at the next.
  void GuessTensors() {
    absl::flat_hash_map<tracer::AllocationId, absl::btree_set<Bytes>> bounds;
    for (const Touch& touch : touches_) {
      const auto known = allocations_.find(touch.use.allocation);
      if (known == allocations_.end() || touch.use.doubtful) continue;
      const Bytes size = known->second.event.size;
      if (IsBulky(size, granularity_.budget)) bounds[known->first].insert({touch.use.offset, size});
    }
    for (Touch& touch : touches_) {
      const auto found = bounds.find(touch.use.allocation);
      if (found == bounds.end() || found->second.size() <= 2 || touch.use.length > 0) continue;
      const auto next = found->second.upper_bound(touch.use.offset);
      if (next != found->second.end()) touch.use.length = *next - touch.use.offset;
      carvings_[found->first].earliest_end = 1;
    }
  }

  void NameAllocations() {
    std::ranges::sort(lifetimes_);
    absl::flat_hash_map<tracer::Processor, std::pair<Identities, Bytes>> states;
    for (const Lifetime& lifetime : lifetimes_) {
      Known& known = allocations_.at(lifetime.id);
      RecordedDevice& device = run_.devices[known.event.device];
      auto& [identities, small_bytes] = states[known.event.device];
      const Bytes small = granularity_.Plans(known.event.size) ? 0 : known.event.size;
      if (!lifetime.ends) {
        known.identity = identities.Take(known.event.size);
        const auto carving = carvings_.find(lifetime.id);
        known.identity.carved = carving != carvings_.end() &&
                                granularity_.Carves(known.event.size, carving->second.latest_start,
                                                    carving->second.earliest_end);
        known.position = device.allocations.size();
        device.allocations.push_back({lifetime.id, known.identity});
        device.unplanned_bytes = std::max(device.unplanned_bytes, small_bytes += small);
      } else if (known.identity.size > 0 && !std::exchange(known.freed, true)) {
        identities.Return(known.identity);
        device.allocations[known.position].freed = true;
        small_bytes -= small;
        const std::vector<std::uint64_t>& times = launch_times_[known.event.device];
        const Tick tick = std::ranges::lower_bound(times, lifetime.time_ns) - times.begin();
        if (tick == 0 || uses_ >= kMostUses) continue;
        granularity_.ForEachPiece(
            known.identity, 0, known.event.size, [&](const Granularity::Piece& piece) {
              if (++uses_ < kMostUses)
                device.history.push_back({tick, piece.unit, 0, {}, Evidence::kFree});
            });
      }
    }
  }

  void AddUse(RecordedDevice& device, Use use, const Touch& touch, std::size_t launch_start) {
    const auto found = allocations_.find(touch.use.allocation);
    if (found == allocations_.end() || uses_ >= kMostUses) return;
    const Known& known = found->second;
    if (touch.use.doubtful) use.evidence = Evidence::kDoubtful;
    if (touch.use.from_fault) use.evidence = Evidence::kFault;
    if (known.identity.carved) use.extent = RoundUp(touch.use.length, Granularity::kPage);
    granularity_.ForEachPiece(
        known.identity, touch.use.offset, touch.use.length, [&](const Granularity::Piece& piece) {
          use.unit = piece.unit;
          use.size = piece.size;
          const auto recent = std::span(device.history).subspan(launch_start);
          if (++uses_ >= kMostUses ||
              (recent.size() < 512 && std::ranges::count(recent, use.unit, &Use::unit) > 0))
            return;
          device.history.push_back(use);
          device.origins[use.unit] = {known.event.id, piece.offset, piece.size};
        });
  }

  static void AbsorbFaults(RecordedDevice& device, std::size_t launch_start) {
    std::vector<Use>& history = device.history;
    const auto first =
        std::ranges::find(history.begin() + static_cast<std::ptrdiff_t>(launch_start),
                          history.end(), Evidence::kFault, &Use::evidence);
    std::vector<Use> faults(first, history.end());
    history.erase(first, history.end());
    std::ranges::sort(faults, {}, &Use::unit);
    faults.erase(std::ranges::unique(faults, {}, &Use::unit).begin(), faults.end());
    device.reach.Absorb(faults, std::span(history).subspan(launch_start));
    history.insert(history.end(), faults.begin(), faults.end());
  }

  void AddUses(bool signatures) {
    std::ranges::stable_sort(touches_, {}, [](const Touch& touch) {
      return std::pair(touch.launch, touch.use.from_fault);
    });
    for (const tracer::Launch& launch : launches_) {
      RecordedDevice& device = run_.devices[launch.device];
      const auto name = run_.kernel_names.find(launch.kernel);
      Use use{.tick = ticks_[launch.index]};
      if (name != run_.kernel_names.end()) {
        const auto [key, added] = keys_.try_emplace(launch.kernel);
        if (added) key->second = KeyOfKernel(name->second);
        use.kernel = key->second;
      }
      const std::size_t start = device.history.size();
      for (const Touch& touch :
           std::ranges::equal_range(touches_, launch.index, {}, &Touch::launch)) {
        if (!touch.use.doubtful || !signatures) AddUse(device, use, touch, start);
      }
      AbsorbFaults(device, start);
      if (signatures) {
        device.history.push_back(
            Signature(use.tick, use.kernel, std::span(device.history).subspan(start)));
      }
    }
    for (auto& [ordinal, device] : run_.devices) {
      std::ranges::stable_sort(device.history, {}, &Use::tick);
      for (const auto& [unit, origin] : device.origins) {
        const auto cost = far_costs_.find({origin.allocation, origin.offset});
        if (cost != far_costs_.end()) device.far_cycle_ns[unit] = static_cast<double>(cost->second);
      }
    }
  }

  RecordedRun& run_;
  const Granularity& granularity_;
  absl::flat_hash_map<tracer::AllocationId, Known> allocations_;
  std::vector<Lifetime> lifetimes_;
  std::vector<tracer::Launch> launches_;
  std::vector<Touch> touches_;
  std::vector<tracer::Sample> samples_;
  std::size_t uses_ = 0;
  Bytes largest_ = 0;
  Bytes name_bytes_ = 0;
  absl::flat_hash_map<tracer::LaunchIndex, GpuRun> runs_;
  absl::flat_hash_map<tracer::LaunchIndex, Tick> ticks_;
  absl::flat_hash_map<tracer::KernelId, KernelKey> keys_;
  absl::flat_hash_map<tracer::Processor, std::vector<std::uint64_t>> launch_times_;
  using Place = std::pair<tracer::AllocationId, Bytes>;
  absl::flat_hash_map<Place, std::uint64_t> far_costs_;
  absl::flat_hash_set<Place> have_left_;
  absl::flat_hash_map<tracer::AllocationId, Carving> carvings_;
  absl::flat_hash_map<tracer::Processor, std::pair<double, double>> departures_;
};

}  // namespace

RecordedDevice::Origin RecordedDevice::OriginOf(UnitId unit) const {
  auto known = static_cast<std::uint64_t>(unit);
  while (!origins.contains(UnitId{known})) --known;
  Origin origin = origins.at(UnitId{known});
  origin.offset += (static_cast<std::uint64_t>(unit) - known) * origin.size;
  return origin;
}

Bytes RecordedBudget(const tracer::Metadata& metadata) {
  if (metadata.gpu_budget > 0) return metadata.gpu_budget;
  return metadata.devices.empty() ? Granularity().budget : metadata.devices.front().memory_bytes;
}

absl::StatusOr<RecordedRun> ReadRun(const std::string& path, const Granularity& granularity,
                                    Reading reading,
                                    const tracer::ProfileReader::Progress& progress) {
  const auto reader = tracer::ProfileReader::Open(path);
  if (!reader.ok()) return reader.status();
  RecordedRun run{(*reader)->metadata()};
  Gatherer gatherer(run, granularity);
  const auto summary =
      (*reader)->Read([&](const tracer::Event& event) { std::visit(gatherer, event); }, progress);
  if (!summary.ok()) return summary.status();
  if (gatherer.largest_allocation() > kLargestAllocation) {
    return absl::OutOfRangeError(
        absl::StrCat(path, " has an allocation of ", FormatBytes(gatherer.largest_allocation()),
                     "; plans are made for up to ", FormatBytes(kLargestAllocation)));
  }
  run.warning = summary->warning;
  if (run.warning.empty() && summary->dropped > 0) {
    run.warning =
        absl::StrCat(path, " lost ", summary->dropped, " events, so its loop may be incomplete");
  }
  gatherer.Finish(reading);
  return run;
}

}  // namespace forefetch
