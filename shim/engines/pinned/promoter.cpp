#include "shim/engines/pinned/promoter.h"

#include <algorithm>

#include "shim/engines/traffic.h"

namespace forefetch::pinned {
namespace {

// Those that the launch surely names. An extent's accesses come in a row.
void ForEachExtent(const Work& work, auto visit) {
  Range previous;
  for (const Access& access : work.accesses) {
    if (!access.doubtful && std::exchange(previous, access.extent) != access.extent)
      visit(Span{access.span.region, access.extent}, Use::Reader(work.kernel, access.scale));
  }
}

// Times are kept by this.
Bytes SizeKey(Range extent) { return RoundUp(extent.size, kGranule); }

bool IsPlannedNear(const Segment* segment) {
  return segment->may_leave() && !segment->belongs_far();
}

}  // namespace

Segments Promoter::Movable(Span extent) const {
  Segments far;
  for (const Segment* segment : table_.In(extent)) {
    // This launch's reservation is what keeps the segment in the table while the lock is let go.
    if (segment->state == State::kFar && segment->waiters > 0 && segment->pins == 0 &&
        !segment->vitals.kept_elsewhere()) {
      far.push_back(segment);
    }
  }
  // A segment that is shared with a sparsely read neighbour comes in without the rest of that.
  if (table_.streaming() && std::ranges::any_of(far, IsPlannedNear))
    far.erase(std::ranges::partition(far, IsPlannedNear).begin(), far.end());
  return far;
}

Bytes Promoter::Promote(const Work& work) {
  table_.mutex.AssertHeld();
  probe_.Collect(work);
  Bytes missed = 0;
  if (table_.totals().far > 0 && work.kernel != KernelKey::kTransfer)
    ForEachExtent(work,
                  [&](Span extent, KernelKey reader) { missed += Consider(work, extent, reader); });
  return missed;
}

Bytes Promoter::Consider(const Work& work, Span extent, KernelKey reader) {
  table_.mutex.AssertHeld();
  const Bytes size = SizeKey(extent.range);
  if (const std::optional<Event> measured = probe_.Awaited(reader, size)) {
    if (Movable(extent).empty() || !placer_.Await(*measured) || table_.capturing()) return 0;
    probe_.Collect(work);
  }
  const Segments far = Movable(extent);
  if (far.empty()) return 0;

  Bytes far_bytes = 0;
  Bytes read_far = 0;
  for (const Segment* segment : far) {
    far_bytes += segment->size();
    read_far += segment->range.Overlap(extent.range);
  }
  const Segment& first = *far.front();
  const double share = static_cast<double>(read_far) / static_cast<double>(size);
  const Promotion::Verdict verdict =
      policy_.Weigh({.address = extent.range.address,
                     .now = table_.now(),
                     .bytes = read_far,
                     .ns = probe_.Time(reader, size).value_or(0) * share,
                     .link_bytes_per_ns = tiers_.costs().link_bytes_per_ns,
                     .bulky = first.bulky,
                     .under_plan = table_.streaming() && first.may_leave(),
                     .planned_far = first.belongs_far(),
                     .planned_near = table_.streaming() && IsPlannedNear(&first)});
  const Bytes misjudged = verdict.misjudged ? far_bytes : 0;

  const auto eligible = [&](const Segment& other) {
    return other.outlook.last_use() < verdict.displaces_before;
  };
  Bytes obtainable = verdict.takes_free_room ? tiers_.card.room() : 0;
  if (verdict.displaces_before > -kNever) {
    table_.ForEach([&](const Segment& other) {
      if (other.displaceable() && eligible(other)) obtainable += other.size();
    });
  }
  // Only a bulky extent is worth bringing in part.
  if (obtainable < (first.bulky ? first.size() : far_bytes)) return misjudged;

  const std::uint64_t since_ns = tracer::Now();
  const tracer::Place place{extent.region,
                            extent.range.address - first.range.address + first.place.offset};
  const Placer::Drain drain(placer_);
  Bytes gain = 0;
  for (const Segment* segment : far) {
    if (gain + segment->size() > obtainable ||
        !placer_.MakeRoom(drain, segment->size(), eligible, false) ||
        !placer_.BringIn(drain, *segment)) {
      break;
    }
    gain += segment->size();
  }
  if (gain > 0) {
    Forget({extent.range.address, 1});
    ReportMiss(work, place, gain, since_ns);
  }
  return misjudged + gain;
}

void Promoter::BeforeLaunch(const Work& work) {
  absl::InlinedVector<FarProbe::Read, 8> reads;
  ForEachExtent(work, [&](Span extent, KernelKey reader) {
    table_.mutex.AssertHeld();
    FarProbe::Read& read = reads.emplace_back(FarProbe::Read{reader, SizeKey(extent.range), 0});
    if (table_.totals().far == 0) return;
    for (const Segment* segment : table_.In(extent)) {
      if (segment->state == State::kFar) read.far += segment->range.Overlap(extent.range);
    }
  });
  probe_.Before(work, reads);
}

}  // namespace forefetch::pinned
