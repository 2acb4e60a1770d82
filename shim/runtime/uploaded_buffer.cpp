#include "shim/runtime/uploaded_buffer.h"

#include <cstring>

#include "base/log.h"
#include "base/streaming_advice.h"
#include "shim/runtime/tensor_events.h"

namespace forefetch {
namespace {

// Kernels read a little past a tensor, for padding or for a stencil's halo.
constexpr Bytes kHalo = KiB(256);
constexpr std::uint64_t kMostPatience = 1 << 16;
// After this many times the patience, a sweep is taken for a single event, and not for a habit.
constexpr std::uint64_t kLongCalm = 64;

// What in a launch may tell a length.
struct Clues {
  absl::InlinedVector<std::uint64_t, 128> numbers;
  CUdeviceptr last_address = 0;  // In the buffer, or at its end.
};

Clues CluesIn(const ExtentGuide::Argument& argument, Range buffer, const RegionMap& regions) {
  const Launch& launch = argument.launch;
  Clues clues{{launch.blocks, launch.threads, launch.blocks * launch.threads}};
  auto& numbers = clues.numbers;
  numbers.insert(numbers.end(), argument.kernel.constants.begin(), argument.kernel.constants.end());
  launch.ForEachArgument(argument.kernel, [&](std::span<const char> bytes, std::size_t /*offset*/) {
    for (std::uint64_t word = 0; !bytes.empty(); word = 0) {
      const std::size_t size = std::min(bytes.size(), sizeof word);
      std::memcpy(&word, bytes.data(), size);
      bytes = bytes.subspan(size);
      if (word - buffer.address <= buffer.size)
        clues.last_address = std::max<CUdeviceptr>(clues.last_address, word);
      if (regions.Find(word, RegionMap::kWidestMargin)) word = 0;
      numbers.push_back(word & UINT32_MAX);
      if (size > sizeof(std::uint32_t))
        numbers.insert(numbers.end(), {word >> 32U, word > UINT32_MAX ? word : 0});
    }
    return true;
  });
  return clues;
}

}  // namespace

void UploadedBuffer::NoteUpload(Process& process, Range destination) {
  const Options& options = process.options();
  if (options.no_stream || options.far_only || options.no_replay) return;
  const std::optional<RegionMap::Entry> entry = process.regions().Find(destination.address);
  if (!entry || !entry->owner || entry->has_tensors || !entry->region.range().Covers(destination))
    return;
  std::shared_ptr<ExtentGuide> guide = entry->guide;
  if (!guide && IsBulky(entry->region.size(), entry->owner->granularity().budget)) {
    guide =
        process.regions().Guide(entry->region, std::make_shared<UploadedBuffer>(process, *entry));
  }
  if (guide) guide->NoteUpload(destination);
}

void UploadedBuffer::NoteUpload(Range range) {
  const absl::MutexLock lock(&mutex_);
  uploads_.Add(range);
}

void UploadedBuffer::Split(Device& owner) {
  Verbose("the buffer at %p streams a tensor at a time", reinterpret_cast<void*>(region_.address));
  split_ = true;
  WithdrawOversizedNote();
  const Bytes segment = owner.granularity().SegmentSize(region_.size());
  for (Bytes offset = 0; offset < region_.size(); offset += segment)
    owner.engine().Revive({region_.id, {region_.address + offset, segment}});
  if (!owner.Carve(region_)) return;
  for (const Range& tensor : uploads_.Tensors()) CountAndRecordTensor(region_, tensor);
}

void UploadedBuffer::Join(Device& owner) {
  split_ = false;
  patience_ =
      understood_ > kLongCalm * patience_ ? kLeastPatience : std::min(2 * patience_, kMostPatience);
  owner.engine().Revive(region_.span());
}

ExtentGuide::Reach UploadedBuffer::Follow(CUdeviceptr address, const Argument* argument) {
  const Range whole = region_.range();
  const std::shared_ptr<Device> owner = owner_.lock();
  if (owner == nullptr) return {whole};
  const absl::MutexLock lock(&mutex_);
  std::optional<Range> reach;
  if (argument != nullptr && !argument->kernel.walks_backwards && uploads_.Starts(address)) {
    const Clues clues = CluesIn(*argument, whole, process_.regions());
    reach = uploads_.Reach(address, {argument->kernel.family, argument->word}, clues.numbers);
    // A later address may be where it is to stop.
    if (reach)
      reach->size = std::max<Bytes>(reach->size, Minus(clues.last_address, reach->address));
  } else if (argument != nullptr && argument->stray && split_) {
    return {{address, 1}};
  }
  if (!reach || IsBulky(reach->size, owner->granularity().budget)) {
    if (split_) {
      Verbose("%s may use all of the buffer at %p, from %p",
              argument != nullptr ? argument->kernel.name.c_str() : "the program",
              reinterpret_cast<void*>(region_.address), reinterpret_cast<void*>(address));
      Join(*owner);
    }
    understood_ = 0;
    return {whole};
  }
  if (++understood_ >= patience_ && !split_) Split(*owner);
  if (!split_) return {whole};
  const CUdeviceptr from = std::max<CUdeviceptr>(reach->address - kHalo, whole.address);
  return {{from, std::min<CUdeviceptr>(reach->end() + kHalo, whole.end()) - from}};
}

}  // namespace forefetch
