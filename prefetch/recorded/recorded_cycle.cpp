#include "prefetch/recorded/recorded_cycle.h"

#include <algorithm>

#include "prefetch/learn/cycle_finder.h"

namespace forefetch {
namespace {

constexpr Tick kSamples = 12;

// The ticks at which to look back for a cycle, the preferred ones first.
std::vector<Tick> SamplePoints(const RecordedDevice& device) {
  std::vector<Tick> points;
  for (Tick sample = kSamples; sample > 1; --sample) {
    points.push_back(std::ssize(device.launches) * sample / kSamples);
  }
  // Faults stop once replay takes hold, which may be early in a long run.
  std::vector<Tick> faults;
  for (const Use& use : device.history) {
    if (use.evidence == Evidence::kFault) faults.push_back(use.tick);
  }
  for (std::size_t tenths = 9; tenths > 5 && !faults.empty(); --tenths) {
    points.push_back(faults[faults.size() * tenths / 10] + 1);
  }
  return points;
}

std::optional<FoundCycle> Vote(const RecordedDevice& device) {
  std::vector<FoundCycle> found;
  for (const Tick point : SamplePoints(device)) {
    const auto end = std::ranges::lower_bound(device.history, point, {}, &Use::tick);
    if (auto cycle = FindCycle({device.history.begin(), end})) found.push_back(std::move(*cycle));
  }
  // A vote weighs what the cycle touches, so that a long prologue of small loops does not win.
  const auto support = [&](const FoundCycle& candidate) {
    const auto votes = std::ranges::count_if(found, [&](const FoundCycle& other) {
      return std::abs(other.cycle.length - candidate.cycle.length) <= candidate.cycle.length / 64;
    });
    return static_cast<double>(votes) * static_cast<double>(WorkingSet(candidate.cycle));
  };
  const auto best = std::ranges::max_element(found, {}, support);
  return best == found.end() ? std::nullopt : std::optional(std::move(*best));
}

FarTimes FarTimesOf(const Cycle& cycle, const RecordedDevice& device) {
  absl::flat_hash_map<UnitId, int> reads;
  for (const Use& use : cycle.uses) reads[use.unit] += use.evidence == Evidence::kArgument ? 1 : 0;
  FarTimes times;
  for (const Use& use : cycle.uses) {
    const auto cost = device.far_cycle_ns.find(use.unit);
    if (cost == device.far_cycle_ns.end() || use.evidence != Evidence::kArgument) continue;
    times[use.far_key()] = cost->second / reads[use.unit] / use.far_share();
  }
  return times;
}

}  // namespace

std::optional<RecordedCycle> MainCycle(const RecordedDevice& device, bool is_compact_plan) {
  if (device.launches.empty()) return std::nullopt;
  RecordedCycle recorded;
  if (is_compact_plan) {
    recorded.cycle = {std::ssize(device.launches), device.history};
    std::erase_if(recorded.cycle.uses,
                  [&](const Use& use) { return use.tick >= recorded.cycle.length; });
  } else if (std::optional<FoundCycle> found = Vote(device)) {
    recorded.start = found->end - found->cycle.length;
    recorded.cycle = std::move(found->cycle);
  } else {
    return std::nullopt;
  }
  device.reach.Extend(recorded.cycle);
  recorded.far_times = FarTimesOf(recorded.cycle, device);
  return recorded;
}

}  // namespace forefetch
