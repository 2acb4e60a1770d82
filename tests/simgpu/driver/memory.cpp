#include "tests/simgpu/driver/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include "tests/simgpu/driver/managed.h"
#include "tests/simgpu/driver/vmm.h"

namespace simgpu {
namespace {

bool Reaches(const Context& context, Agent agent, const Region& region, Access access) {
  const int device = context.device->index;
  if (region.kind == Region::Kind::kDevice) {
    return agent == Agent::kCopy || region.location == device || context.peers[region.location];
  }
  if (region.kind != Region::Kind::kMapping) return true;
  const int wanted =
      access == Access::kWrite ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ;
  return region.access[device + 1] >= wanted ||
         (agent == Agent::kCopy && region.access[region.location + 1] >= wanted);
}

}  // namespace

Pages::Pages(std::size_t size, std::size_t alignment, int protection, CUdeviceptr hint)
    : size_(RoundUp(size, getpagesize())) {
  Require(size < 1ULL << 46 && alignment < 1ULL << 46, CUDA_ERROR_OUT_OF_MEMORY);
  alignment = RoundUp(alignment, getpagesize());
  void* mapped = mmap(BytesAt(hint), size_ + alignment, protection,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  Require(mapped != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  base_ = RoundUp(AddressOf(mapped), alignment);
  const std::size_t skipped = base_ - AddressOf(mapped);
  if (skipped != 0) munmap(mapped, skipped);
  munmap(BytesAt(base_ + size_), alignment - skipped);
  if (protection != PROT_NONE && size >= kChunk) {
    madvise(BytesAt(base_), size_, Config().hollow != 0 ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  }
}

Pages::~Pages() { munmap(BytesAt(base_), size_); }

Charge::Charge(int location, std::size_t bytes) : location_(location), bytes_(bytes) {
  Stats& stats = Sim().stats;
  if (location == kHost) {
    Require(bytes <= Config().pinned_limit - stats.pinned_bytes, CUDA_ERROR_OUT_OF_MEMORY);
    stats.pinned_bytes += bytes;
    stats.bytes_pinned += bytes;
    stats.peak_pinned_bytes = std::max(stats.peak_pinned_bytes, stats.pinned_bytes);
    constexpr std::uint64_t kPinningRate = 4'600'000'000;
    AdvanceTo(Sim().pinning.Book(Now(), TimeFor(bytes, kPinningRate)).end);
    return;
  }
  Device& device = GetDevice(location);
  Require(bytes <= device.unpinned_bytes(), CUDA_ERROR_OUT_OF_MEMORY);
  AdvanceTo(EvictManaged(device, bytes, Now()));
  device.plain_bytes += bytes;
  CountDeviceBytes(static_cast<std::int64_t>(bytes));
}

Charge::~Charge() {
  if (location_ == kHost) {
    Sim().stats.pinned_bytes -= bytes_;
  } else {
    Sim().devices[location_].plain_bytes -= bytes_;
    CountDeviceBytes(-static_cast<std::int64_t>(bytes_));
  }
}

void CountDeviceBytes(std::int64_t change) {
  Stats& stats = Sim().stats;
  stats.device_bytes += change;
  stats.peak_device_bytes = std::max(stats.peak_device_bytes, stats.device_bytes);
}

void AdmitNeighbour() {
  for (Device& device : Sim().devices) {
    const std::uint64_t bytes =
        std::min(Config().neighbour - device.neighbour_bytes, device.unpinned_bytes());
    EvictManaged(device, bytes, Now());
    device.neighbour_bytes += bytes;
  }
}

std::map<CUdeviceptr, Region>& Regions() {
  static auto* const kRegions = new std::map<CUdeviceptr, Region>;
  return *kRegions;
}

Region& AddRegion(Region::Kind kind, CUdeviceptr base, std::size_t size, int location) {
  static std::uint64_t last_id = 0;
  Region& region = Regions()[base];
  region.kind = kind;
  region.base = base;
  region.size = size;
  region.data = BytesAt(base);
  region.location = location;
  region.id = ++last_id;
  return region;
}

Region* FindRegion(CUdeviceptr address) {
  const auto next = Regions().upper_bound(address);
  if (next == Regions().begin()) return nullptr;
  Region& region = std::prev(next)->second;
  return address - region.base < region.size ? &region : nullptr;
}

std::vector<Piece> Resolve(const Context& context, Agent agent, CUdeviceptr address,
                           std::size_t size, Access access, std::uint64_t sequence) {
  std::vector<Piece> pieces;
  while (size != 0) {
    Region* region = FindRegion(address);
    Require(region != nullptr && Reaches(context, agent, *region, access) &&
                sequence > region->unmapped_after,
            CUDA_ERROR_ILLEGAL_ADDRESS);
    const std::size_t offset = address - region->base;
    const std::size_t length = std::min(size, region->size - offset);
    if (region->physical != nullptr) PoisonUntouched(*region->physical, offset, length);
    pieces.push_back({region, address, region->data + offset, length});
    address += length;
    size -= length;
  }
  return pieces;
}

}  // namespace simgpu
