#include "shim/runtime/jax.h"

#include "shim/runtime/caller.h"
#include "shim/runtime/process.h"
#include "shim/runtime/tensor_events.h"

namespace forefetch {

// Its segments are dead until something names them, so no launch may go unexamined meanwhile.
class Jax::Pool final : public ExtentGuide {
 public:
  Pool(Device& owner, const Region& region)
      : owner_(owner.weak_from_this()),
        region_(region),
        segment_(owner.granularity().SegmentSize(region.size())),
        used_(RoundUp(region.size(), segment_) / segment_) {
    Gate().RaisePressure();
  }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() override { Gate().LowerPressure(); }

  Reach Follow(CUdeviceptr address, const Argument* /*argument*/) override {
    const std::optional<Range> sure = Get().Follow(*this, address);
    if (!sure) {
      if (!whole_.exchange(true)) Revive(region_.range());
      return {region_.range()};
    }
    Reach reach{Clip(*sure)};
    // As with PyTorch's tensors, a kernel may be given an address just before its data.
    const CUdeviceptr later = std::min(address + RegionMap::kWidestMargin, End() - 1);
    if (sure->address != address && !sure->Holds(later)) {
      const Range beyond = Get().Follow(*this, later).value_or(region_.range());
      reach.doubtful = Clip({sure->end(), beyond.end() - sure->end()});
    }
    NoteUse(reach.sure);
    NoteUse(reach.doubtful);
    return reach;
  }

  void NoteUse(Range range) override {
    if (range.size == 0) return;
    const std::size_t last = (range.end() - 1 - region_.address) / segment_;
    for (std::size_t i = (range.address - region_.address) / segment_; i <= last; ++i) {
      if (used_[i].load(std::memory_order_acquire)) continue;
      Revive({region_.address + (i * segment_), segment_});
      used_[i].store(true, std::memory_order_release);
    }
  }

  Range range() const { return region_.range(); }

  std::atomic<bool> recognised = false;

 private:
  CUdeviceptr End() const { return region_.range().end(); }

  Range Clip(Range range) const {
    return {std::max<CUdeviceptr>(range.address, region_.address), range.Overlap(region_.range())};
  }

  void Revive(Range range) const {
    if (const std::shared_ptr<Device> owner = owner_.lock())
      owner->engine().Revive({region_.id, range});
  }

  const std::weak_ptr<Device> owner_;
  const Region region_;
  const Bytes segment_;
  std::vector<std::atomic<bool>> used_;
  std::atomic<bool> whole_ = false;
};

Jax& Jax::Get() {
  static auto& jax = *new Jax;
  return jax;
}

bool Jax::Expect(const void* code) {
  if (Cuda().Init(0) != CUDA_SUCCESS) return false;
  const Process& process = Process::Start();
  if (process.engine() == EngineKind::kNone || process.options().far_only) return false;
  // Devices that work together share the handles of their memory.
  int devices = 0;
  const void* none = nullptr;
  if (Cuda().DeviceGetCount(&devices) != CUDA_SUCCESS || devices != 1 ||
      !library_.compare_exchange_strong(none, LibraryOf(code))) {
    return false;
  }
  sizing_ = true;
  return true;
}

void Jax::Attach(ReadStatistics read) {
  sizing_ = false;
  const absl::MutexLock lock(&reading_);
  read_ = std::move(read);
}

void Jax::Detach() {
  Attach(nullptr);
  library_ = nullptr;
  const absl::MutexLock lock(&mutex_);
  arrays_ = {};
  elsewhere_.clear();
  newest_.clear();
  largest_ = recognised_ = 0;
}

bool Jax::IsCaller() const {
  const void* library = library_;
  return library != nullptr && CallingLibrary() == library;
}

CUresult Jax::AllocatePool(Device& device, Bytes size, CUdeviceptr& address) {
  Region region;
  if (const CUresult result = device.AllocateUnused(size, region); result != CUDA_SUCCESS)
    return result;
  address = region.address;
  budget_ = device.granularity().budget;
  const auto pool = std::make_shared<Pool>(device, region);
  Process::Get()->regions().Guide(region, pool);
  const absl::MutexLock lock(&mutex_);
  newest_.push_back(pool);
  return CUDA_SUCCESS;
}

bool Jax::Knows(Arrays::Handle array) const {
  const absl::ReaderMutexLock lock(&mutex_);
  return arrays_.Knows(array) || elsewhere_.contains(array);
}

void Jax::AddArray(Arrays::Handle array, Range range) {
  const std::optional<RegionMap::Entry> entry = Process::Get()->regions().Find(range.address);
  const auto* pool = entry ? dynamic_cast<const Pool*>(entry->guide.get()) : nullptr;
  const std::optional<Statistics> statistics =
      pool != nullptr && !pool->recognised ? Read() : std::nullopt;
  {
    const absl::MutexLock lock(&mutex_);
    if (statistics) Recognise(statistics->in_pools);
    // The statistics do not count an array that another library has lent.
    if (pool == nullptr || !pool->recognised || !pool->range().Covers(range)) {
      elsewhere_.insert(array);
      return;
    }
    if (!arrays_.Add(array, range)) return;
  }
  entry->guide->NoteUse(range);
  entry->owner->engine().Revive({entry->region.id, range});
  CountAndRecordTensor(entry->region, range);
}

void Jax::RemoveArray(Arrays::Handle array) {
  std::optional<Range> range;
  {
    const absl::MutexLock lock(&mutex_);
    range = arrays_.Remove(array);
    elsewhere_.erase(array);
  }
  if (!range || !tracer::Recording()) return;
  const std::optional<RegionMap::Entry> entry = Process::Get()->regions().Find(range->address);
  if (entry && entry->guide) RecordTensorFree(entry->region, *range);
}

std::optional<Jax::Statistics> Jax::Read() {
  const absl::ReaderMutexLock reading(&reading_);
  const std::optional<Statistics> statistics = read_ ? read_() : std::nullopt;
  const absl::MutexLock lock(&mutex_);
  if (statistics) largest_ = std::max(largest_, statistics->largest);
  return statistics;
}

bool Jax::WouldHinder(Bytes unknown) {
  if (unknown <= budget_ / 8) return false;
  const std::optional<Statistics> statistics = Read();
  return statistics && statistics->in_use > budget_;
}

// The library allocates constants and the like in the same way as pools. It rounds each up to whole
// pages, and its first pool may be too small to have been seen here.
void Jax::Recognise(Bytes in_pools) {
  if (newest_.empty()) return;
  std::vector<std::shared_ptr<Pool>> pools;
  Bytes all = 0;
  for (const std::weak_ptr<Pool>& each : std::exchange(newest_, {})) {
    if (std::shared_ptr<Pool> pool = each.lock()) all += pools.emplace_back(pool)->range().size;
  }
  const Bytes grown = Minus(in_pools, std::exchange(recognised_, std::max(recognised_, in_pools)));
  const auto explains = [&](Bytes size, std::size_t count) {
    return size < grown + (count * Granularity::kPage) && size + Granularity::kPage >= grown;
  };
  const auto one = std::ranges::find_if(
      pools, [&](const auto& pool) { return explains(pool->range().size, 1); });
  if (one != pools.end()) {
    (*one)->recognised = true;
  } else if (explains(all, pools.size())) {
    for (const auto& pool : pools) pool->recognised = true;
  }
}

std::optional<Range> Jax::Follow(const Pool& pool, CUdeviceptr address) {
  Bytes known = 0;
  {
    const absl::ReaderMutexLock lock(&mutex_);
    if (const std::optional<Range> array = arrays_.At(address); array && pool.recognised)
      return array;
    known = arrays_.bytes();
  }
  const std::optional<Statistics> statistics = Read();
  if (!statistics) return std::nullopt;
  const absl::MutexLock lock(&mutex_);
  Recognise(statistics->in_pools);
  if (!pool.recognised) return std::nullopt;
  if (const std::optional<Range> array = arrays_.At(address)) return array;
  // Another thread may have added or removed arrays since the statistics were read.
  known = std::min(known, arrays_.bytes());
  Range reach = arrays_.Around(address, std::min(largest_, Minus(statistics->in_use, known)));
  // A free block that can be neither in another pool nor before the address comes after it.
  const Range whole = pool.range();
  const Bytes free = statistics->largest_free;
  if (free > Minus(statistics->in_pools, whole.size) &&
      free > arrays_.WidestGapBefore(whole, address)) {
    const CUdeviceptr end =
        std::max<CUdeviceptr>(whole.end() - std::min(free, whole.size), address + 1);
    reach.size = std::min<Bytes>(reach.size, end - reach.address);
  }
  return reach;
}

}  // namespace forefetch
