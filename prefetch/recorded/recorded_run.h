// A profile as the planner sees it: each device's history of uses, and what its launches took.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "prefetch/learn/reach.h"
#include "prefetch/model/identity.h"
#include "prefetch/model/packing.h"
#include "tracer/format/profile_reader.h"

namespace forefetch {

struct RecordedDevice {
  struct Launch {
    tracer::LaunchIndex index = 0;
    tracer::LaunchKind kind{};
    tracer::KernelId kernel = tracer::kNoKernel;
    double gpu_ns = 0;   // 0 if it was not recorded.
    double host_ns = 0;  // The program's own time before this launch, waits left out.
    Tick waits_for = 0;  // Before that time, it waited for the launch this many back. 0 for none.
  };
  struct Allocation {
    tracer::AllocationId id;
    Identity identity;
    bool freed = false;
  };
  struct Origin {
    tracer::AllocationId allocation;
    Bytes offset;
    Bytes size;
  };

  // Of a unit in the history, or of a later piece of one.
  Origin OriginOf(UnitId unit) const;

  std::vector<Launch> launches;  // By tick.
  std::vector<Use> history;
  Reach reach;  // Has the faults that arguments explain, which `history` lacks.
  std::vector<Allocation> allocations;               // In the order made.
  absl::flat_hash_map<UnitId, Origin> origins;       // Of each unit in the history.
  absl::flat_hash_map<UnitId, double> far_cycle_ns;  // Of the units that the run read far.
  Bytes unplanned_bytes = 0;  // The most that small allocations took at once.
  double link_bytes_per_ns = 0;
  double unpack_bytes_per_ns = 0;
  std::optional<double> dirty_share;
  Packables packables;
};

struct RecordedRun {
  // Reading stops taking in launches here, which bounds the memory needed.
  static constexpr std::size_t kMostLaunches = 1'000'000;

  tracer::Metadata metadata;
  std::string warning;
  bool has_tensors = false;
  std::map<tracer::Processor, RecordedDevice> devices;
  absl::flat_hash_map<tracer::KernelId, std::string> kernel_names;
};

// The GPU budget that the run had, or its card's size.
Bytes RecordedBudget(const tracer::Metadata& metadata);

struct Reading {
  bool signatures = false;  // Adds the cue that an engine which sees faults gives each launch.
  // For a profile without tensors, when the run that it will start may report them.
  bool guess_tensors = false;
};

absl::StatusOr<RecordedRun> ReadRun(const std::string& path, const Granularity& granularity,
                                    Reading reading,
                                    const tracer::ProfileReader::Progress& progress = {});

}  // namespace forefetch
