// Which segments are to be sampled, packed, staged or spilled.
#include <algorithm>

#include "shim/engines/pinned/segments/segment_table.h"

namespace forefetch::pinned {

void SegmentTable::SetForm(const Segment& segment, Form form) {
  if (segment.form == form) return;
  Edit(segment, [&](Segment& own) { own.form = form; });
  requested.SignalAll();
}

void SegmentTable::Revise(const Segment& segment, absl::FunctionRef<void(Assay&)> change) {
  Edit(segment, [&](Segment& own) { change(own.assay); });
}

void SegmentTable::OfferSample(const Segment& segment) {
  // The checksum watches over a packed copy.
  if (!takes_samples_ || !segment.assay.Due(now_) || segment.held != Form::kRaw ||
      segment.state != State::kResident || !segment.streamable()) {
    return;
  }
  if (to_sample_.insert(segment.range.address).second) requested.SignalAll();
}

const Segment* SegmentTable::NextSample() {
  while (!to_sample_.empty()) {
    const Segment* segment = At(to_sample_.extract(to_sample_.begin()).value());
    if (segment != nullptr && segment->state == State::kResident && !segment->vitals.dead() &&
        segment->assay.Due(now_)) {
      return segment;
    }
  }
  return nullptr;
}

void SegmentTable::QueueStaging(const Segment& segment) {
  std::optional<Tick> due;
  if (segment.needs_staging() && segment.streamable() && !segment.vitals.dead())
    due = segment.fetch_due.value_or(segment.outlook.due());
  if (due == kNever) due.reset();
  if (due == segment.staging_due) return;
  if (segment.staging_due) stagings_.erase({*segment.staging_due, segment.range.address});
  Own(segment).staging_due = due;
  if (due) stagings_.emplace(*due, segment.range.address);
}

const Segment* SegmentTable::NextToStage() {
  if (const Segment* next = NextFetch(); next != nullptr && next->needs_staging()) return next;
  while (!stagings_.empty()) {
    const Segment& segment = *At(stagings_.begin()->second);
    if (segment.fetch_due || stagings_.begin()->first >= now_) return &segment;
    stagings_.erase(stagings_.begin());  // Its use never came.
    Own(segment).staging_due.reset();
  }
  return nullptr;
}

Backing SegmentTable::TakeStaged(const Segment& segment) {
  if (segment.state != State::kAway) return {};
  Backing staged;
  Edit(segment, [&](Segment& own) { staged.swap(own.contents.staged); });
  return staged;
}

const Segment* SegmentTable::NextSpill() const {
  if (totals_.to_spill == 0) return nullptr;
  const auto it = std::ranges::find_if(segments_, [](const auto& entry) {
    return entry.second->state == State::kAway && entry.second->needs_spilling();
  });
  return it != segments_.end() ? it->second.get() : nullptr;
}

bool SegmentTable::RequestSpill() {
  const Segment* victim = nullptr;
  for (const auto& [end, segment] : segments_) {
    if (segment->state != State::kAway || segment->held != Form::kPackedOnCard ||
        segment->form != Form::kPackedOnCard || !segment->streamable() || segment->in_use()) {
      continue;
    }
    if (victim == nullptr || segment->outlook.Distance(now_) > victim->outlook.Distance(now_))
      victim = segment.get();
  }
  if (victim != nullptr) SetForm(*victim, Form::kPackedOnHost);
  return victim != nullptr;
}

}  // namespace forefetch::pinned
