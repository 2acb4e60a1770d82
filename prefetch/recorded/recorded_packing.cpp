#include "prefetch/recorded/recorded_packing.h"

#include <algorithm>

namespace forefetch {
namespace {

// Each of the unit's segments packs by itself.
Packable PackedTo(double share, Bytes size, Bytes segment) {
  const auto part = [&](Bytes bytes) {
    const auto stored = static_cast<Bytes>(share * static_cast<double>(bytes));
    return std::pair(stored, RoundUp(stored, Granularity::kPage));
  };
  const auto [stored, footprint] = part(segment);
  const auto [last_stored, last_footprint] = part(size % segment);
  const Bytes whole = size / segment;
  return {(whole * stored) + last_stored, (whole * footprint) + last_footprint,
          whole > 0 ? footprint : last_footprint};
}

auto PlaceOf(const tracer::Sample& sample) { return std::pair(sample.allocation, sample.offset); }

}  // namespace

Packables SampledPackables(const RecordedDevice& device, std::vector<tracer::Sample> samples,
                           const Granularity& granularity) {
  std::ranges::sort(samples, {}, [](const tracer::Sample& sample) {
    return std::pair(PlaceOf(sample), ~sample.time_ns);
  });
  samples.erase(std::ranges::unique(samples, {}, PlaceOf).begin(), samples.end());

  Packables packables;
  for (const auto& [unit, origin] : device.origins) {
    auto sample =
        std::ranges::upper_bound(samples, std::pair(origin.allocation, origin.offset), {}, PlaceOf);
    if (sample == samples.begin()) continue;
    Packable history;
    double stored = 0;
    Bytes at = origin.offset;
    const Bytes end = origin.offset + origin.size;
    for (--sample; at < end && sample != samples.end(); ++sample) {
      if (sample->allocation != origin.allocation || at < sample->offset ||
          at - sample->offset >= sample->bytes || !WorthPacking(sample->stored, sample->bytes)) {
        break;
      }
      const Bytes overlap = std::min(sample->bytes - (at - sample->offset), end - at);
      stored += static_cast<double>(overlap) * static_cast<double>(sample->stored) /
                static_cast<double>(sample->bytes);
      history.Add(
          {.unchanged_for = static_cast<Tick>(std::min<Bytes>(sample->unchanged_for, kNever)),
           .has_changed = sample->has_changed});
      at += overlap;
    }
    if (at < end) continue;
    history.Add(PackedTo(stored / static_cast<double>(origin.size), origin.size,
                         granularity.SegmentSize(origin.size)));
    packables[unit] = history;
  }
  return packables;
}

Packables AssumedPackables(const RecordedDevice& device, double share,
                           const Granularity& granularity) {
  Packables packables;
  for (const auto& [unit, origin] : device.origins)
    packables[unit] = PackedTo(share, origin.size, granularity.SegmentSize(origin.size));
  return packables;
}

}  // namespace forefetch
