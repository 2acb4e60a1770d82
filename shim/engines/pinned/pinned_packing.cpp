// What the pinned engine tells a policy of packing, and how it takes packing back.
#include "shim/engines/pinned/pinned_engine.h"

namespace forefetch::pinned {

void PinnedEngine::ListPackables(Findings& findings) const {
  if (!tiers_.codec || Unpromised() < tiers_.UnpackingMargin()) return;
  table_.ForEach([&](const Segment& segment) {
    const std::optional<Packing>& packing = segment.assay.packing();
    if (!packing || !segment.streamable()) return;
    const bool watched = segment.held != Form::kRaw;
    findings.packables.push_back(
        {segment.range,
         {packing->stored, packing->footprint(), packing->footprint(),
          watched ? kNever : segment.assay.unchanged_for(), segment.assay.has_changed()},
         segment.held});
  });
}

void PinnedEngine::KeepPromise(Bytes loss) {
  if (!tiers_.assured()) return;
  if (table_.totals().packed == 0 && table_.in_flight() == 0) {
    tiers_.staging.Close();
    tiers_.EndAssurance();
  } else if (!tiers_.AssureUnpacking(table_.totals().all + loss) &&
             table_.totals().all <= tiers_.obtainable()) {
    UnpackAll();
  }
}

void PinnedEngine::UnpackAll() {
  if (!tiers_.assured()) return;
  const SegmentTable::Hold hold(table_);
  table_.AwaitMovers();
  table_.ForEach([&](const Segment& segment) {
    table_.mutex.AssertHeld();
    table_.SetForm(segment, Form::kRaw);
    mapper_.DropStaged(segment);
    if (segment.held != Form::kRaw) mapper_.DropSpareCopy(segment);
  });
  tiers_.staging.Close();
  // Those on the card go first, since each leaves room there for the next.
  for (const Form form : {Form::kPackedOnCard, Form::kPackedOnHost}) {
    table_.ForEach([&](const Segment& segment) {
      table_.mutex.AssertHeld();
      if (segment.state != State::kAway || segment.held != form) return;
      if (table_.Worthless(segment)) {
        mapper_.Discard(Claim(table_, segment));
      } else {
        mapper_.MapInPlace(segment);
      }
    });
  }
  if (table_.totals().packed == 0) tiers_.EndAssurance();
  // The plan counts on what was packed.
  if (table_.streaming()) streamer_.NoteMissed(tiers_.card.limit());
}

bool PinnedEngine::ClearPacked(Bytes wanted) {
  const auto enough = [&] { return tiers_.card.used() + wanted <= tiers_.card.limit(); };
  const SegmentTable::Hold hold(table_);
  mapper_.DropCardSpares();
  table_.ForEach([&](const Segment& segment) {
    table_.mutex.AssertHeld();
    if (enough() || segment.state != State::kAway || segment.held != Form::kPackedOnCard) return;
    table_.CancelFetch(segment);
    mapper_.Unpack(Claim(table_, segment), Tier::kHost);
  });
  return enough();
}

}  // namespace forefetch::pinned
