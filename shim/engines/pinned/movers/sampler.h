// Samples resident segments in the background, for a plan to know what would pack.
#pragma once

#include <vector>

#include "shim/engines/pinned/segments/segment_table.h"
#include "shim/engines/pinned/tiers/tiers.h"

namespace forefetch::pinned {

// Nothing waits for a sample. If its segment moves meanwhile, it has read other bytes, and is
// ignored.
//
// It works on the evictor's thread. Every method needs the table's lock held, and may let go of it.
class Sampler {
 public:
  Sampler(SegmentTable& table, Tiers& tiers) : table_(table), tiers_(tiers) {}

  // Starts on those that are due, unless others are under way. Returns whether it has.
  bool Begin();
  // Returns whether they have ended. With `abandon`, it waits for that and discards the results.
  bool Finish(bool abandon = false);
  bool busy() const { return !batch_.empty(); }

 private:
  struct Subject {
    Span span;
    std::uint64_t moves;
  };

  void Take(const Segment& segment, const codec::Tally& tally)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(table_.mutex);

  SegmentTable& table_;
  Tiers& tiers_;
  const Stream stream_{Stream::Priority::kHighest};
  const Tallies tallies_;
  std::vector<Subject> batch_;
  Tick began_ = 0;
  std::optional<Event> done_;  // Nothing if the driver has refused.
};

}  // namespace forefetch::pinned
