#include "shim/engines/pinned/codec/codec.h"

#include <algorithm>
#include <array>
#include <optional>

#include "base/driver.h"

namespace forefetch::pinned {
namespace {

constexpr const char* kPtx =
#include "shim/engines/pinned/codec/kernels.ptx"
    ;

std::optional<codec::Job> JobFor(const PageList& raw, const PageList& packed, codec::Layout layout,
                                 CUdeviceptr tally) {
  const Bytes fixed = layout.EscapesAt(layout.Tiles(raw.bytes()));
  if (raw.bytes() == 0 || packed.bytes() < fixed + codec::kTileValues) return std::nullopt;
  return codec::Job{raw.pages(), packed.pages(),
                    tally,       layout,
                    raw.bytes(), static_cast<std::uint32_t>(packed.bytes() - fixed)};
}

CUresult Launch(CUfunction kernel, codec::Job& job, unsigned tiles, unsigned rows,
                CUstream stream) {
  std::array<void*, 1> parameters = {&job};
  return Cuda().LaunchKernel(kernel, (tiles + codec::kBlockTiles - 1) / codec::kBlockTiles, rows, 1,
                             codec::kBlockThreads, 1, 1, 0, stream, parameters.data(), nullptr);
}

}  // namespace

void PageList::Append(CUdeviceptr address, Bytes size) {
  for (Bytes offset = 0; offset < size; offset += codec::kPageBytes, ++count_) {
    if (count_ < pages_.size()) pages_[count_] = address + offset;
  }
}

Packing Packing::WithEscapes(codec::Layout layout, Bytes raw, Bytes escapes) {
  return {layout,
          layout.EscapesAt(layout.Tiles(raw)) + std::max<Bytes>(escapes, codec::kTileValues)};
}

Packing Packing::Estimate(const codec::Tally& tally, Bytes raw) {
  std::array<Packing, codec::kLayouts> trials{};
  for (std::uint32_t number = 0; number < codec::kLayouts; ++number) {
    const codec::Layout layout = codec::LayoutNumber(number);
    const Bytes escapes =
        Bytes{tally.sampled_escapes.at(number)} * layout.Tiles(raw) / layout.SampledTiles(raw);
    trials.at(number) = WithEscapes(layout, raw, escapes);
  }
  return std::ranges::min(trials, {}, &Packing::stored);
}

Tallies::Tallies() {
  void* results = nullptr;
  if (Cuda().MemAlloc(&device_, kCount * sizeof(codec::Tally)) == CUDA_SUCCESS &&
      Cuda().MemHostAlloc(&results, kCount * sizeof(codec::Tally), 0) == CUDA_SUCCESS) {
    results_ = static_cast<codec::Tally*>(results);
  }
}

Tallies::~Tallies() {
  if (results_ != nullptr) Cuda().MemFreeHost(results_);
  if (device_ != 0) Cuda().MemFree(device_);
}

CUresult Tallies::Clear(std::size_t first, std::size_t count, CUstream stream) const {
  return Cuda().MemsetD8Async(address(first), 0, count * sizeof(codec::Tally), stream);
}

CUresult Tallies::Fetch(std::size_t first, std::size_t count, CUstream stream) const {
  return Cuda().MemcpyDtoHAsync(&results_[first], address(first), count * sizeof(codec::Tally),
                                stream);
}

Codec::Codec() {
  const Driver& cuda = Cuda();
  loaded_ = stream_ && cuda.ModuleLoadData(&module_, kPtx) == CUDA_SUCCESS &&
            cuda.ModuleGetFunction(&sample_, module_, "forefetch_sample") == CUDA_SUCCESS &&
            cuda.ModuleGetFunction(&pack_, module_, "forefetch_pack") == CUDA_SUCCESS &&
            cuda.ModuleGetFunction(&unpack_, module_, "forefetch_unpack") == CUDA_SUCCESS;
}

Codec::~Codec() {
  if (module_ != nullptr) Cuda().ModuleUnload(module_);
}

CUresult Codec::Sample(const PageList& raw, CUdeviceptr tally, CUstream stream) const {
  codec::Job job{.raw = raw.pages(), .tally = tally, .raw_bytes = raw.bytes()};
  if (job.raw_bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  return Launch(sample_, job, codec::LayoutNumber(0).SampledTiles(job.raw_bytes), codec::kLayouts,
                stream);
}

CUresult Codec::Pack(const PageList& packed, const PageList& raw, codec::Layout layout,
                     CUdeviceptr tally, CUstream stream) const {
  std::optional<codec::Job> job = JobFor(raw, packed, layout, tally);
  if (!job) return CUDA_ERROR_INVALID_VALUE;
  const unsigned tiles = layout.Tiles(job->raw_bytes);
  const CUresult result = Launch(pack_, *job, tiles, 1, stream);
  return result == CUDA_SUCCESS ? Launch(unpack_, *job, tiles, 1, stream) : result;
}

CUresult Codec::Unpack(const PageList& raw, const PageList& packed, codec::Layout layout,
                       CUstream stream) const {
  std::optional<codec::Job> job = JobFor(raw, packed, layout, 0);
  if (!job) return CUDA_ERROR_INVALID_VALUE;
  return Launch(unpack_, *job, layout.Tiles(job->raw_bytes), 1, stream);
}

}  // namespace forefetch::pinned
