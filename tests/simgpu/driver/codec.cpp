// The host twins of the product's codec kernels.
#include "tests/simgpu/codec/reference.h"
#include "tests/simgpu/driver/memory.h"
#include "tests/simgpu/driver/modules.h"

namespace simgpu {
namespace {

namespace codec = forefetch::codec;

template <typename Byte>
reference::Paged Reach(Gpu& gpu, const codec::Pages& pages, std::uint32_t bytes) {
  reference::Paged paged;
  for (std::uint32_t page = 0; page * codec::kPageBytes < bytes; ++page) {
    gpu.Scan(reinterpret_cast<Byte*>(pages.at(page)), codec::kPageBytes, [&](std::span<Byte> all) {
      Require(all.size() == codec::kPageBytes, CUDA_ERROR_MISALIGNED_ADDRESS);
      paged.Append(const_cast<std::byte*>(all.data()));
    });
  }
  return paged;
}

std::uint32_t PackedBytes(const codec::Job& job) {
  return job.layout.EscapesAt(job.layout.Tiles(job.raw_bytes)) + job.escape_room;
}

codec::Tally& TallyOf(Gpu& gpu, const codec::Job& job) {
  return gpu.Write(reinterpret_cast<codec::Tally*>(job.tally), 1).front();
}

void SampleTwin(Gpu& gpu, codec::Job job) {
  const reference::Paged raw = Reach<const std::byte>(gpu, job.raw, job.raw_bytes);
  codec::Tally& tally = TallyOf(gpu, job);
  if (Config().hollow == 0) {
    reference::Sample(raw, tally);
  } else {
    tally.sampled_escapes.fill(job.raw_bytes / codec::kSampleStride);  // Nothing packs.
  }
  gpu.SetDuration(1'000 +
                  TimeFor(std::uint64_t{job.raw_bytes} * codec::kLayouts / codec::kSampleStride,
                          Config().memory_rate));
}

void PackTwin(Gpu& gpu, codec::Job job) {
  reference::Pack(Reach<std::byte>(gpu, job.packed, PackedBytes(job)),
                  Reach<const std::byte>(gpu, job.raw, job.raw_bytes), job.layout,
                  TallyOf(gpu, job));
}

void UnpackTwin(Gpu& gpu, codec::Job job) {
  const reference::Paged packed = Reach<const std::byte>(gpu, job.packed, PackedBytes(job));
  if (job.tally == 0) {
    reference::Unpack(Reach<std::byte>(gpu, job.raw, job.raw_bytes), packed, job.layout);
  } else {
    reference::Compare(Reach<const std::byte>(gpu, job.raw, job.raw_bytes), packed, job.layout,
                       TallyOf(gpu, job));
  }
}

}  // namespace

std::span<const Kernel> CodecKernels() {
  static constexpr std::array kKernels = {Describe<SampleTwin>("forefetch_sample"),
                                          Describe<PackTwin>("forefetch_pack"),
                                          Describe<UnpackTwin>("forefetch_unpack")};
  return kKernels;
}

}  // namespace simgpu
