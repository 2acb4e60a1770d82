#include "shim/engines/pinned/movers/table_search.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "base/log.h"
#include "shim/cuda/unlocked.h"
#include "shim/engines/traffic.h"

namespace forefetch::pinned {
namespace {

constexpr Bytes kWord = sizeof(CUdeviceptr);
constexpr Bytes kReadAtOnce = KiB(256);
// Taken for the size of a tensor that was made before reports were listened to.
constexpr Bytes kGuessedTensor = KiB(64);
// Every product with a bias would otherwise cost its weight a search each time it leaves.
constexpr int kSearchesToTrust = 32;

void WarnUnread() {
  FOREFETCH_WARN_ONCE("could not search for pointer tables, so some data stays mapped");
}

}  // namespace

TableSearch::~TableSearch() {
  if (words_ != nullptr) Cuda().MemFreeHost(words_);
}

void TableSearch::AddRegion(Span region) {
  const absl::MutexLock lock(&mutex_);
  regions_[region.range.address] = region;
}

void TableSearch::RemoveRegion(Range region) {
  const absl::MutexLock reading(&reading_);
  const absl::MutexLock lock(&mutex_);
  regions_.erase(region.address);
  Free(region);
}

void TableSearch::Free(Range range) {
  for (KnownByStart* known : {&tensors_, &guesses_}) {
    for (auto it = known->lower_bound(range.address); it != known->end() && it->first < range.end();
         it = known->erase(it)) {
      if (it->second.buffer) it->second.buffer->freed = true;
    }
  }
}

void TableSearch::NoteTensor(Range tensor, bool alive) {
  const absl::MutexLock lock(&mutex_);
  // Until now a guess has stood for a whole region, which outlives any one tensor.
  if (!std::exchange(has_tensors_, true)) guesses_.clear();
  if (alive) {
    tensors_.insert_or_assign(tensor.address, Known{tensor.size});
  } else {
    Free(tensor);
  }
}

void TableSearch::ForgetTensors() {
  const absl::MutexLock lock(&mutex_);
  tensors_.clear();
}

bool TableSearch::Trusts(KernelKey kernel) const {
  const absl::MutexLock lock(&mutex_);
  const auto it = clean_searches_.find(kernel);
  return it != clean_searches_.end() && it->second >= kSearchesToTrust;
}

void TableSearch::Judge(const Witnesses& witnesses, bool clean) {
  const absl::MutexLock lock(&mutex_);
  for (const KernelKey kernel : witnesses.Kernels()) {
    int& count = clean_searches_[kernel];
    count = clean && count >= 0 ? count + 1 : -1;
  }
}

std::shared_ptr<SmallBuffer> TableSearch::BufferAt(const SmallAccess& access) {
  const absl::MutexLock lock(&mutex_);
  auto it = tensors_.upper_bound(access.address);
  if (it != tensors_.begin() &&
      access.address - std::prev(it)->first < std::prev(it)->second.size) {
    --it;
  } else {
    const Bytes rest = std::min<Bytes>(access.region.end() - access.address, kGuessedTensor);
    const Range guess = has_tensors_ ? Range{access.address, rest} : access.region;
    it = guesses_.try_emplace(guess.address, Known{guess.size}).first;
  }
  std::shared_ptr<SmallBuffer>& buffer = it->second.buffer;
  if (!buffer) buffer = std::make_shared<SmallBuffer>(Range{it->first, it->second.size});
  return buffer;
}

std::vector<Range> TableSearch::Regions() const {
  const absl::MutexLock lock(&mutex_);
  std::vector<Range> ranges;
  ranges.reserve(regions_.size());
  for (const auto& [address, region] : regions_) ranges.push_back(region.range);
  return ranges;
}

std::vector<TableSearch::Piece> TableSearch::Readable(std::vector<Range> ranges) const {
  std::ranges::sort(ranges, {}, &Range::address);
  std::vector<Piece> readable;
  CUdeviceptr covered = 0;
  const absl::MutexLock lock(&mutex_);
  for (const Range& range : ranges) {
    auto region = regions_.upper_bound(range.address);
    if (region == regions_.begin()) continue;
    --region;
    const CUdeviceptr from = std::max<CUdeviceptr>(RoundUp(range.address, kWord), covered);
    const CUdeviceptr to =
        RoundDown(std::min<CUdeviceptr>(range.end(), region->second.range.end()), kWord);
    for (CUdeviceptr at = from; at < to; at += kReadAtOnce) {
      readable.push_back({{region->second.region, at - region->first},
                          {at, std::min<Bytes>(to - at, kReadAtOnce)}});
    }
    covered = std::max(covered, to);
  }
  return readable;
}

bool TableSearch::Read(std::vector<Range> ranges,
                       absl::FunctionRef<void(std::span<const CUdeviceptr>)> visit) {
  const absl::MutexLock reading(&reading_);
  const std::vector<Piece> pieces = Readable(std::move(ranges));
  if (pieces.empty()) return true;
  if (!stream_ || !*stream_) stream_.emplace();
  if (!*stream_) return false;
  if (void* words = nullptr; words_ == nullptr) {
    if (Cuda().MemHostAlloc(&words, kReadAtOnce, 0) != CUDA_SUCCESS) return false;
    words_ = words;
  }
  auto* const words = static_cast<CUdeviceptr*>(words_);
  for (auto next = pieces.begin(); next != pieces.end();) {
    const auto first = next;
    const std::uint64_t began_ns = tracer::Now();
    Bytes filled = 0;
    bool issued = true;
    for (; next != pieces.end() && filled + next->range.size <= kReadAtOnce; ++next) {
      issued &= Cuda().MemcpyDtoHAsync(words + (filled / kWord), next->range.address,
                                       next->range.size, stream_->get()) == CUDA_SUCCESS;
      filled += next->range.size;
    }
    if (Cuda().StreamSynchronize(stream_->get()) != CUDA_SUCCESS || !issued) return false;
    for (const auto& [place, range] : std::span(first, next)) {
      ReportMove({began_ns, 0, device_, place.allocation, place.offset, range.size,
                  tracer::Direction::kToHost, tracer::MoveCause::kPlan});
    }
    visit({words, filled / kWord});
  }
  return true;
}

bool TableSearch::Clears(SegmentTable& table, const SegmentTable::Claim& claim) {
  table.mutex.AssertHeld();
  const Segment& segment = claim.segment();
  Witnesses witnesses = table.TakeWitnesses(segment);
  witnesses.DropClean();
  if (witnesses.empty()) return true;
  bool found = false;
  bool any = false;
  const auto look = [&, all = table.Bounds()](std::span<const CUdeviceptr> words) {
    for (const CUdeviceptr word : words) {
      if (!all.Holds(word)) continue;
      any = true;
      found |= witnesses.reach().Holds(word);
    }
  };
  const bool read = WhileUnlocked(table.mutex, [&] { return Read(witnesses.Ranges(), look); });
  if (!read) WarnUnread();
  if (read && !any) witnesses.NoteClean();
  Judge(witnesses, read && !any);
  if (found || !read) table.NoteTable(segment);
  return segment.may_leave();
}

void TableSearch::SearchAll(SegmentTable& table) {
  table.mutex.AssertHeld();
  absl::flat_hash_set<CUdeviceptr> pages;
  const auto look = [&, all = table.Bounds()](std::span<const CUdeviceptr> words) {
    for (const CUdeviceptr word : words) {
      if (all.Holds(word)) pages.insert(RoundDown(word, kGranule));
    }
  };
  const bool read = WhileUnlocked(table.mutex, [&] { return Read(Regions(), look); });
  if (!read) WarnUnread();
  absl::flat_hash_set<tracer::AllocationId> found;
  for (const CUdeviceptr page : pages) {
    if (const Segment* segment = table.At(page)) found.insert(segment->place.allocation);
  }
  table.ForEach([&](const Segment& segment) {
    table.mutex.AssertHeld();
    if (!read || found.contains(segment.place.allocation)) table.NoteTable(segment);
  });
}

}  // namespace forefetch::pinned
