#include "shim/engines/managed/managed_pool.h"

#include <algorithm>

#include "base/driver.h"
#include "base/log.h"
#include "prefetch/model/engine_traits.h"

namespace forefetch::managed {
namespace {

// Pages that nothing has touched cost nothing, so a block's unused end is free.
constexpr Bytes kLargeBlock = GiB(1);
constexpr Bytes kSmallBlock = MiB(32);
constexpr Bytes kAlignment = 512;

bool IsLarge(Bytes size) { return kManagedTraits.granularity.Plans(size); }

}  // namespace

Bytes ManagedPool::Footprint(Bytes size) {
  return RoundUp(size, IsLarge(size) ? Granularity::kPage : kAlignment);
}

void ManagedPool::Advise(Range block) const {
  const auto advise = [&](CUmem_advise advice) {
    const CUresult result =
        Cuda().MemAdvise(block.address, block.size, advice, {CU_MEM_LOCATION_TYPE_DEVICE, device_});
    if (result != CUDA_SUCCESS) FOREFETCH_WARN_ONCE("cuMemAdvise failed (%s)", ErrorName(result));
  };
  if (options_.read_mostly) advise(CU_MEM_ADVISE_SET_READ_MOSTLY);
  if (options_.managed_policy == ManagedPolicy::kAdvice) {
    advise(CU_MEM_ADVISE_SET_PREFERRED_LOCATION);
    advise(CU_MEM_ADVISE_SET_ACCESSED_BY);
  }
}

std::optional<Range> ManagedPool::AddBlock(Arena& arena, Bytes size) {
  CUdeviceptr address = 0;
  if (Cuda().MemAllocManaged(&address, size, CU_MEM_ATTACH_GLOBAL) != CUDA_SUCCESS)
    return std::nullopt;
  const Range block{address, size};
  Advise(block);
  arena.AddBlock(block);
  return block;
}

std::optional<CUdeviceptr> ManagedPool::Allocate(Bytes footprint) {
  const bool large = IsLarge(footprint);
  if (large && contiguous_next_ != 0 && large_.AllocateAt({contiguous_next_, footprint})) {
    return std::exchange(contiguous_next_, contiguous_next_ + footprint);
  }
  Arena& arena = large ? large_ : small_;
  if (const std::optional<std::uint64_t> address = arena.Allocate(footprint)) return address;
  const Bytes usual = large ? kLargeBlock : kSmallBlock;
  if (!AddBlock(arena, std::max(footprint, usual)) && footprint < usual) {
    AddBlock(arena, RoundUp(footprint, Granularity::kPage));
  }
  return arena.Allocate(footprint);
}

void ManagedPool::Free(Range range) {
  const bool large = IsLarge(range.size);
  Arena& arena = large ? large_ : small_;
  arena.Free(range);
  Release(arena, large ? kLargeBlock : kSmallBlock);
}

void ManagedPool::Release(Arena& arena, Bytes keep) {
  if (&arena == &large_ && contiguous_next_ != 0) return;  // That block may await its first use.
  while (const std::optional<Range> block = arena.TakeSpareBlock(keep))
    Cuda().MemFree(block->address);
}

bool ManagedPool::SetContiguous(Bytes bytes) {
  contiguous_next_ = 0;
  if (bytes == 0) return true;
  const std::optional<Range> block = AddBlock(large_, RoundUp(bytes, Granularity::kPage));
  if (block) contiguous_next_ = block->address;
  return block.has_value();
}

}  // namespace forefetch::managed
