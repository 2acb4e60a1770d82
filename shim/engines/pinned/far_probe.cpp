#include "shim/engines/pinned/far_probe.h"

#include <algorithm>

namespace forefetch::pinned {
namespace {

// A far measurement also takes in the next launches, if they name nothing: they may follow a
// pointer that the first one stored.
constexpr int kFarLaunchesMeasured = 3;
// A kernel's first launch includes loading it, so the least of its first few times counts.
constexpr int kFirstSamples = 3;
// Shapes change while kernel and size stay the same. Prime, so as to visit every launch of a loop.
constexpr unsigned kRemeasureEvery = 31;
// Below this, launch overhead is longer than reading the whole extent.
constexpr Bytes kSmallestGuessed = MiB(128);
// With less than this far, and less than a quarter, a time says little about the whole extent.
constexpr Bytes kSmallestTelling = MiB(32);

}  // namespace

FarProbe::FarProbe(CUdevice device) {
  int kilohertz = 0;
  int bits = 0;
  Cuda().DeviceGetAttribute(&kilohertz, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, device);
  Cuda().DeviceGetAttribute(&bits, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, device);
  memory_bytes_per_ns_ = 2 * (kilohertz / 1e6) * (bits / 8.0);  // Two transfers a clock.
}

std::optional<double> FarProbe::Time(KernelKey kernel, Bytes size) const {
  const auto it = far_.find({kernel, size});
  return it == far_.end() ? std::nullopt : std::optional(it->second.ns);
}

std::optional<Event> FarProbe::Awaited(KernelKey kernel, Bytes size) const {
  if (Time(kernel, size)) return std::nullopt;
  const auto it = std::ranges::find_if(closed_, [&](const Measurement& measurement) {
    return measurement.far && measurement.kernel == kernel &&
           std::ranges::count(measurement.reads, size, &Read::size) > 0;
  });
  return it == closed_.end() ? std::nullopt : std::optional(it->end);
}

FarTimes FarProbe::Estimates(double link_bytes_per_ns) const {
  FarTimes times;
  for (const auto& [key, timing] : resident_)
    times[key] = timing.ns * memory_bytes_per_ns_ / link_bytes_per_ns;
  for (const auto& [key, timing] : far_) times[key] = timing.ns;
  return times;
}

void FarProbe::Collect(const Work& work) {
  if (open_ && open_->launches > 0 &&
      (!open_->far || !work.accesses.empty() || open_->launches >= kFarLaunchesMeasured)) {
    closed_.push_back(std::move(*open_));
    open_.reset();
  }
  for (; !closed_.empty() && closed_.front().end.Query() != Event::Progress::kPending;
       closed_.pop_front()) {
    const Measurement& measurement = closed_.front();
    const std::optional<double> ns = measurement.end.NsSince(measurement.start);
    if (!ns) continue;
    for (const auto& [size, far] : measurement.reads) {
      const double whole_ns =
          far > 0 ? *ns * static_cast<double>(size) / static_cast<double>(far) : *ns;
      Timing& timing = (measurement.far ? far_ : resident_)[{measurement.kernel, size}];
      const bool early = timing.samples > 0 && (timing.samples < kFirstSamples || !measurement.far);
      timing = {early ? std::min(timing.ns, whole_ns) : whole_ns, timing.samples + 1};
    }
  }
}

void FarProbe::Before(const Work& work, std::span<const Read> reads) {
  if (open_ || work.kernel == KernelKey::kTransfer) return;
  const bool far = std::ranges::any_of(reads, [](const Read& read) { return read.far > 0; });
  const bool remeasure = far && ++far_launches_ % kRemeasureEvery == 0;
  const Timings& timings = far ? far_ : resident_;
  std::vector<Read> measured;
  for (const Read& read : reads) {
    const bool telling = far ? read.far >= std::min(read.size / 4, kSmallestTelling)
                             : read.size >= kSmallestGuessed && memory_bytes_per_ns_ > 0;
    if (!telling) continue;
    const auto it = timings.find({work.kernel, read.size});
    if (remeasure || it == timings.end() || it->second.samples < kFirstSamples)
      measured.push_back(read);
  }
  if (measured.empty()) return;
  open_ = {far, work.kernel, std::move(measured), work.stream,
           Event::Record(work.stream, Event::Timing::kOn)};
}

void FarProbe::After(const Work& work) {
  if (!open_ || open_->stream != work.stream) return;
  open_->end = Event::Record(work.stream, Event::Timing::kOn);
  ++open_->launches;
}

}  // namespace forefetch::pinned
