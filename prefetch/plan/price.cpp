#include "prefetch/plan/price.h"

#include <algorithm>
#include <array>
#include <vector>

#include "prefetch/model/identity.h"
#include "prefetch/plan/cost_model.h"

namespace forefetch {
namespace {

// GPU time as a share of link time: a link-bound loop, and one where both must overlap fully.
constexpr std::array kComputeShares = {0.3, 1.0};
constexpr double kHostBoundShare = 0.7;
// The host's time for a launch, in a compiled program and in an interpreted one.
constexpr std::array kLaunchNs = {2e3, 15e3};
// The pace is measured in the first laps, while the link stalls the program. Under a plan it is
// quicker, by an amount that is not known beforehand, so a lap is priced at both of these shares.
constexpr std::array kPaceShares = {0.5, 0.9};
// What hidden transfers are taken to cost all the same, as a share of their time.
constexpr double kTrafficWeight = 0.08;
// What a round trip costs the launching thread, in hints, fences and contention.
constexpr double kHostNsPerMove = 60e3;
constexpr double kPinnedBytesPerNs = 3;

// The plan's time over the floor, summed over the kinds of loop that this one may be.
double Penalty(const Timeline& timeline, std::span<const Plan::Absence> absences, Bytes least,
               const Costs& costs) {
  const double link_ns = static_cast<double>(least) / costs.link_bytes_per_ns;
  double penalty = static_cast<double>(absences.size()) * costs.move_ns / link_ns;
  std::vector<double> gpu(timeline.work.size());
  for (const double share : kComputeShares) {
    std::ranges::transform(timeline.work, gpu.begin(),
                           [&](double work) { return work * share * link_ns; });
    penalty += PredictCycleNs(absences, {gpu, {}}, costs) / link_ns;
  }
  // Where the program cannot launch as fast as the GPU runs, every launch takes about as long.
  std::ranges::fill(gpu, kHostBoundShare * link_ns / static_cast<double>(gpu.size()));
  return penalty + (PredictCycleNs(absences, {gpu, {}}, costs) / link_ns);
}

// The same in nanoseconds, for a cycle whose kernels have been timed.
double TimedPenalty(const Timeline& timeline, std::span<const Plan::Absence> absences,
                    const Costs& costs, std::span<const double> paces, Bytes staging = 0) {
  double ns = kTrafficWeight * ((TrafficOf(absences) / costs.link_bytes_per_ns) +
                                (static_cast<double>(absences.size()) * costs.move_ns));
  std::vector<double> gpu(timeline.work.size());
  std::ranges::transform(timeline.work, gpu.begin(),
                         [&](double work) { return work * timeline.measured_ns; });
  for (const double launch_ns : paces) {
    const std::vector<double> host(gpu.size(), launch_ns);
    ns += PredictCycleNs(absences, {gpu, host}, costs, staging) / static_cast<double>(paces.size());
  }
  return ns;
}

// What it takes to stream these units instead of those that stream now: an exchange, and pinning.
double ChangeNs(const Timeline& timeline, std::span<const Plan::Absence> absences,
                const Costs& costs, const absl::flat_hash_set<UnitId>& streamed_now) {
  absl::flat_hash_set<UnitId> streamed;
  for (const Plan::Absence& absence : absences) {
    if (!absence.blank && absence.form == Form::kRaw) streamed.insert(absence.unit);
  }
  Bytes copies = 0;
  Bytes added = 0;
  for (const Timeline::Unit& unit : timeline.units) {
    if (!streamed.contains(unit.id)) continue;
    copies += unit.size;
    added += streamed_now.contains(unit.id) ? 0 : unit.size;
  }
  const Bytes to_pin = Minus(copies, costs.pinned.value_or(copies));
  return (static_cast<double>(added) / costs.link_bytes_per_ns) +
         (static_cast<double>(to_pin) / kPinnedBytesPerNs);
}

// What it takes to change units' forms. Packing needs no trip across the link, but a copy on the
// host does.
double ReformNs(std::span<const Plan::Absence> absences, const Costs& costs,
                const Incumbents& incumbents) {
  absl::flat_hash_set<UnitId> seen;
  double ns = 0;
  for (const Plan::Absence& absence : absences) {
    if (absence.blank || !seen.insert(absence.unit).second ||
        absence.form == incumbents.FormOf(absence.unit)) {
      continue;
    }
    ns += costs.move_ns + (static_cast<double>(absence.traffic()) / costs.link_bytes_per_ns);
  }
  return ns;
}

}  // namespace

double TrafficOf(std::span<const Plan::Absence> absences) {
  double bytes = 0;
  for (const Plan::Absence& absence : absences) bytes += static_cast<double>(absence.traffic());
  return bytes;
}

Price PriceOf(const Timeline& timeline, std::span<const Plan::Absence> absences, Bytes least,
              const Costs& costs, const Incumbents& incumbents) {
  if (timeline.measured_ns == 0)
    return {Penalty(timeline, absences, std::max(least, Granularity::kPage), costs)};
  return {TimedPenalty(timeline, absences, costs, kLaunchNs),
          ChangeNs(timeline, absences, costs, incumbents.streamed)};
}

Price PacedPriceOf(const Timeline& timeline, std::span<const Plan::Absence> absences, Bytes staging,
                   const Costs& costs, const Incumbents& incumbents) {
  const double moving_ns =
      kHostNsPerMove * static_cast<double>(absences.size()) / static_cast<double>(timeline.length);
  std::array paces = kPaceShares;
  for (double& pace : paces) pace = (pace * costs.launch_ns) + moving_ns;
  return {TimedPenalty(timeline, absences, costs, paces, staging),
          ChangeNs(timeline, absences, costs, incumbents.streamed) +
              ReformNs(absences, costs, incumbents)};
}

}  // namespace forefetch
