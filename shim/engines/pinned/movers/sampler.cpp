#include "shim/engines/pinned/movers/sampler.h"

#include "shim/cuda/unlocked.h"
#include "shim/engines/traffic.h"

namespace forefetch::pinned {

bool Sampler::Begin() {
  table_.mutex.AssertHeld();
  if (busy() || !stream_ || !tallies_) return false;
  batch_.reserve(Tallies::kCount);
  while (batch_.size() < Tallies::kCount) {
    const Segment* segment = table_.BeginSample();
    if (segment == nullptr) break;
    batch_.push_back(segment);
  }
  if (batch_.empty()) return false;
  began_ = table_.now();
  done_.reset();

  const Unlocked unlocked(table_.mutex);
  CUstream stream = stream_.get();
  CUresult result = tallies_.Clear(0, batch_.size(), stream);
  for (std::size_t i = 0; i < batch_.size() && result == CUDA_SUCCESS; ++i)
    result =
        tiers_.codec->Sample(PagesOf(batch_[i]->contents.backing), tallies_.address(i), stream);
  if (result == CUDA_SUCCESS && tallies_.Fetch(0, batch_.size(), stream) == CUDA_SUCCESS)
    done_ = Event::Record(stream);
  return true;
}

bool Sampler::Finish(bool abandon) {
  table_.mutex.AssertHeld();
  if (!busy()) return false;
  const Event::Progress progress =
      WhileUnlocked(table_.mutex, [&] { return stream_.Poll(abandon ? std::nullopt : done_); });
  if (progress == Event::Progress::kPending) return false;

  const std::vector<const Segment*> batch = std::exchange(batch_, {});
  for (const Segment* segment : batch) table_.EndSample(*segment);
  if (progress == Event::Progress::kFailed) return true;
  for (std::size_t i = 0; i < batch.size(); ++i) {
    const Segment& segment = *batch[i];
    if (segment.vitals.dead()) continue;
    table_.Revise(segment, [&](Assay& assay) { assay.Take(tallies_[i], segment.size(), began_); });
    if (!tracer::Recording()) continue;
    const Assay& assay = segment.assay;
    tracer::Record(
        tracer::Sample{tracer::Now(), segment.place.allocation, segment.place.offset,
                       segment.size(), Packing::Estimate(tallies_[i], segment.size()).stored,
                       static_cast<std::uint64_t>(assay.unchanged_for()), assay.has_changed()});
  }
  return true;
}

}  // namespace forefetch::pinned
