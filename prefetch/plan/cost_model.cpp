#include "prefetch/plan/cost_model.h"

#include <algorithm>
#include <deque>
#include <vector>

namespace forefetch {
namespace {

constexpr Tick kWarmLaps = 2;
constexpr Tick kCountedLaps = 2;
// What each direction of a PCIe link loses while the other is busy too.
constexpr double kDuplexLoss = 0.16;
// A checksum reads what unpacking writes, and no more.
constexpr double kChecksumShare = 0.6;

// Device memory given up by evictions, in the order in which it becomes free.
class Room {
 public:
  void Free(double time, Bytes size) { freed_.push_back({time, size}); }

  // When `size` bytes are free.
  double Take(Bytes size) {
    double time = 0;
    while (size > 0 && !freed_.empty()) {
      Freed& front = freed_.front();
      const Bytes part = std::min(size, front.size);
      time = front.time;
      size -= part;
      front.size -= part;
      if (front.size == 0) freed_.pop_front();
    }
    return time;
  }

 private:
  struct Freed {
    double time;
    Bytes size;
  };
  std::deque<Freed> freed_;
};

struct Step {
  Tick tick;
  bool is_fetch;
  Tick due;
  Bytes size;
  Bytes traffic;
  Form form;

  auto operator<=>(const Step&) const = default;
};

// The room that is free when a lap begins, if the plan uses all of it at its fullest.
Bytes SpareAtStart(std::span<const Step> steps) {
  std::int64_t level = 0;
  std::int64_t peak = 0;
  for (const Step& step : steps) {
    level += static_cast<std::int64_t>(step.size) * (step.is_fetch ? 1 : -1);
    peak = std::max(peak, level);
  }
  return peak;
}

}  // namespace

double PredictCycleNs(std::span<const Plan::Absence> absences, const Timing& timing,
                      const Costs& costs, Bytes staging) {
  const Tick length = std::ssize(timing.gpu);
  std::vector<Step> steps;
  for (const Plan::Absence& absence : absences) {
    const Tick fetch_at = absence.bring_after % length;
    steps.push_back({(absence.evict_after + (absence.blank ? 0 : costs.grace)) % length, false, 0,
                     absence.size, absence.traffic(), absence.form});
    steps.push_back({fetch_at, true, fetch_at + absence.due - absence.bring_after, absence.size,
                     absence.traffic(), absence.form});
  }
  std::ranges::sort(steps);

  const double rate = costs.link_bytes_per_ns * (1 - (kDuplexLoss * costs.dirty_share));
  Room room;
  room.Free(0, SpareAtStart(steps));
  Room stage;
  stage.Free(0, staging);
  std::vector<double> ready(length);  // When the units of the coming launch at each tick arrive.
  std::vector<double> ended(length);  // When the latest launch at each tick did.
  double host = 0;
  double gpu = 0;
  double inbound = 0;
  double outbound = 0;
  double unpacked = 0;
  double warm = 0;
  for (Tick lap = 0; lap < kWarmLaps + kCountedLaps; ++lap) {
    if (lap == kWarmLaps) warm = gpu;
    auto step = steps.begin();
    for (Tick tick = 0; tick < length; ++tick) {
      if (const Tick back = timing.waits_for.empty() ? 0 : timing.waits_for[tick]; back > 0) {
        host = std::max(host, ended[(tick + length - std::min(back, length)) % length]);
      }
      host = std::max(host + (timing.host.empty() ? 0 : timing.host[tick]), ready[tick]);
      gpu = std::max(gpu, host) + timing.gpu[tick];
      ended[tick] = gpu;
      for (; step != steps.end() && step->tick == tick; ++step) {
        const double copy = static_cast<double>(step->traffic) / rate;
        if (step->form != Form::kRaw) {
          // Unpacking, and the checksum that shows the copy to be still good, take the GPU's time.
          const double unpack = static_cast<double>(step->size) / costs.unpack_bytes_per_ns;
          if (!step->is_fetch) {
            room.Free(gpu + costs.evict_latency_ns, step->size);
            gpu += kChecksumShare * unpack;
            continue;
          }
          double start = std::max({unpacked, host, room.Take(step->size)});
          if (step->form == Form::kPackedOnHost) {
            const Bytes staged = std::min(step->traffic, staging);
            inbound = std::max(inbound, stage.Take(staged)) + copy;
            start = std::max(start, inbound);
            stage.Free(start + unpack + costs.fetch_latency_ns, staged);
          }
          unpacked = start + unpack;
          gpu += unpack;
          double& arrival = ready[step->due % length];
          arrival = std::max(arrival, unpacked + costs.fetch_latency_ns);
        } else if (step->is_fetch) {
          inbound = std::max({inbound, host, room.Take(step->size)}) + copy;
          double& arrival = ready[step->due % length];
          arrival = std::max(arrival, inbound + costs.fetch_latency_ns);
        } else {
          outbound = std::max(outbound, gpu + costs.evict_latency_ns) + (copy * costs.dirty_share);
          room.Free(outbound, step->size);
        }
      }
    }
  }
  return (gpu - warm) / kCountedLaps;
}

}  // namespace forefetch
