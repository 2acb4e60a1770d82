#include "shim/engines/pinned/tiers/mapping.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>

#include "absl/container/inlined_vector.h"
#include "base/driver.h"

namespace forefetch::pinned {
namespace {

constexpr Bytes kWindow = GiB(4);
// Above counts and the usual positive floats (0x3..., 0x4...), below the negative ones (0xb...).
constexpr Bytes kOffsetInWindow = 0x5000'0000;
// Successive regions start at different offsets, lest they compete for the same TLB sets.
constexpr Bytes kOffsets = 16;
constexpr Bytes kOffsetStep = MiB(32);
// Leaves most of the address space to the program.
constexpr int kMostWindows = 8192;

std::atomic<int> windows = 0;

// Where the kernel has room, or 0. Left to itself, the driver starts at about 12 GiB, where any two
// integers with a small second one read as an address.
CUdeviceptr HighAddress(Bytes size) {
  constexpr Bytes kAlignment = MiB(512);
  const Bytes probed = size + (2 * kAlignment);
  void* room = mmap(nullptr, probed, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) return 0;
  munmap(room, probed);
  return RoundUp(reinterpret_cast<CUdeviceptr>(room), kAlignment);
}

}  // namespace

Bytes SizeOf(std::span<const Chunk> chunks) {
  Bytes size = 0;
  for (const Chunk& chunk : chunks) size += chunk.size;
  return size;
}

PageList PagesOf(std::span<const Chunk> chunks) {
  static_assert(kGranule == codec::kPageBytes);
  PageList pages;
  for (const Chunk& chunk : chunks) pages.Append(chunk.alias, chunk.size);
  return pages;
}

CUresult Grant(CUdeviceptr address, Bytes size, std::span<const CUdevice> devices) {
  absl::InlinedVector<CUmemAccessDesc, 2> access;
  for (const CUdevice device : devices) {
    access.push_back({{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
  }
  return Cuda().MemSetAccess(address, size, access.data(), access.size());
}

CUresult Map(CUdeviceptr address, std::span<const Chunk> chunks,
             std::span<const CUdevice> devices) {
  CUresult result = CUDA_SUCCESS;
  Bytes size = 0;
  std::size_t mapped = 0;
  for (const Chunk& chunk : chunks) {
    result = Cuda().MemMap(address + size, chunk.size, 0, chunk.handle, 0);
    if (result != CUDA_SUCCESS) break;
    size += chunk.size;
    ++mapped;
  }
  if (result == CUDA_SUCCESS && size > 0) result = Grant(address, size, devices);
  if (result != CUDA_SUCCESS) Unmap(address, chunks.first(mapped));
  return result;
}

CUresult Unmap(CUdeviceptr address, std::span<const Chunk> chunks) {
  return chunks.empty() ? CUDA_SUCCESS : Cuda().MemUnmap(address, SizeOf(chunks));
}

CUresult ForEachPiece(std::span<const Chunk> to, std::span<const Chunk> from, Bytes largest,
                      absl::FunctionRef<CUresult(CUdeviceptr, CUdeviceptr, Bytes)> visit) {
  Bytes to_done = 0;
  Bytes from_done = 0;
  const auto advance = [](std::span<const Chunk>& chunks, Bytes& done, Bytes size) {
    done = (done + size) % chunks.front().size;
    if (done == 0) chunks = chunks.subspan(1);
  };
  while (!to.empty() && !from.empty()) {
    const Bytes size =
        std::min({to.front().size - to_done, from.front().size - from_done, largest});
    const CUresult result = visit(to.front().alias + to_done, from.front().alias + from_done, size);
    if (result != CUDA_SUCCESS) return result;
    advance(to, to_done, size);
    advance(from, from_done, size);
  }
  return CUDA_SUCCESS;
}

CUresult CopyChunks(std::span<const Chunk> to, std::span<const Chunk> from, CUstream stream,
                    Bytes most) {
  return ForEachPiece(
      to, from, SizeOf(to), [&](CUdeviceptr target, CUdeviceptr source, Bytes size) {
        size = std::min(size, most);
        most -= size;
        return size > 0 ? Cuda().MemcpyAsync(target, source, size, stream) : CUDA_SUCCESS;
      });
}

std::shared_ptr<Window> Window::Reserve(Bytes size) {
  static std::atomic<Bytes> sequence = 0;
  CUdeviceptr reserved = 0;
  const Bytes roomy = size + kWindow;
  if (windows < kMostWindows &&
      Cuda().MemAddressReserve(&reserved, roomy, 0, HighAddress(roomy), 0) == CUDA_SUCCESS) {
    ++windows;
    const Bytes offset = kOffsetInWindow + (sequence++ % kOffsets * kOffsetStep);
    return std::make_shared<Window>(reserved, roomy, RoundUp(reserved - offset, kWindow) + offset);
  }
  if (Cuda().MemAddressReserve(&reserved, size, 0, 0, 0) != CUDA_SUCCESS) return nullptr;
  ++windows;
  return std::make_shared<Window>(reserved, size, reserved);
}

Window::~Window() {
  Cuda().MemAddressFree(reserved_, reserved_size_);
  --windows;
}

}  // namespace forefetch::pinned
