#include "shim/engines/pinned/movers/sampler.h"

#include "absl/cleanup/cleanup.h"
#include "shim/cuda/unlocked.h"
#include "shim/engines/traffic.h"

namespace forefetch::pinned {

bool Sampler::Begin() {
  table_.mutex.AssertHeld();
  if (busy() || !stream_ || !tallies_) return false;
  std::vector<PageList> pages;
  Backing chunks;
  while (batch_.size() < Tallies::kCount) {
    const Segment* segment = table_.NextSample();
    if (segment == nullptr) break;
    const Backing& backing = segment->contents.backing;
    batch_.push_back({{segment->place.allocation, segment->range}, segment->moves});
    pages.push_back(PagesOf(backing));
    chunks.insert(chunks.end(), backing.begin(), backing.end());
  }
  if (batch_.empty()) return false;
  began_ = table_.now();
  done_.reset();
  tiers_.card.BeginReading(std::move(chunks));

  WhileUnlocked(table_.mutex, [&] {
    const absl::Cleanup issued = [&] {
      if (!done_) stream_.Drain();
      tiers_.card.ReadUntil(done_.value_or(Event()));
    };
    CUstream stream = stream_.get();
    CUresult result = tallies_.Clear(0, pages.size(), stream);
    for (std::size_t i = 0; i < pages.size() && result == CUDA_SUCCESS; ++i)
      result = tiers_.codec->Sample(pages[i], tallies_.address(i), stream);
    if (result == CUDA_SUCCESS && tallies_.Fetch(0, pages.size(), stream) == CUDA_SUCCESS) {
      if (const Event done = Event::Record(stream); done.recorded()) done_ = done;
    }
  });
  return true;
}

bool Sampler::Finish(bool abandon) {
  table_.mutex.AssertHeld();
  if (!busy()) return false;
  const Event::Progress progress =
      WhileUnlocked(table_.mutex, [&] { return stream_.Poll(abandon ? std::nullopt : done_); });
  if (progress == Event::Progress::kPending) return false;

  tiers_.card.EndReading();
  const std::vector<Subject> batch = std::exchange(batch_, {});
  for (std::size_t i = 0; i < batch.size() && progress == Event::Progress::kDone; ++i) {
    for (const Segment* segment : table_.In(batch[i].span)) {
      if (segment->moves == batch[i].moves && !segment->vitals.dead()) Take(*segment, tallies_[i]);
    }
  }
  return true;
}

void Sampler::Take(const Segment& segment, const codec::Tally& tally) {
  table_.Revise(segment, [&](Assay& assay) { assay.Take(tally, segment.size(), began_); });
  if (!tracer::Recording()) return;
  tracer::Record(tracer::Sample{tracer::Now(), segment.place.allocation, segment.place.offset,
                                segment.size(), Packing::Estimate(tally, segment.size()).stored,
                                static_cast<std::uint64_t>(segment.assay.unchanged_for()),
                                segment.assay.has_changed()});
}

}  // namespace forefetch::pinned
