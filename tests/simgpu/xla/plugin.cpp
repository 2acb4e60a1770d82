#include "tests/simgpu/xla/plugin.h"

#include <cuda.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "shim/hooks/pjrt_abi.h"

namespace simgpu {
namespace {

namespace pjrt = forefetch::pjrt;
using pjrt::Query;
using pjrt::Slot;

constexpr std::size_t kPage = 2 << 20;
constexpr std::size_t kAlignment = 256;

std::size_t RoundUp(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

void Must(CUresult result) {
  if (result != CUDA_SUCCESS) std::abort();
}

class Allocator final : public XlaAllocator {
 public:
  void Open(std::span<const pjrt::Option> options) {
    *this = {};
    for (const pjrt::Option& option : options) {
      const std::string_view name(option.name, option.name_size);
      if (name == "preallocate") preallocates_ = option.integer != 0;
      if (name == "map") maps_ = option.integer != 0;
    }
    CUcontext context = nullptr;
    Must(cuInit(0));
    Must(cuDevicePrimaryCtxRetain(&context, 0));
    Must(cuCtxSetCurrent(context));
    std::size_t free = 0;
    Must(cuMemGetInfo(&free, &limit_));
    limit_ = limit_ / 4 * 3;
  }

  void Close() {
    Must(cuCtxSynchronize());
    for (const auto& [address, size, handle] : blocks_) {
      Must(maps_ ? cuMemUnmap(address, size) : cuMemFree(address));
      if (!maps_) continue;
      Must(cuMemRelease(handle));
      Must(cuMemAddressFree(address, size));
    }
  }

  void* Allocate(std::size_t size) override {
    size = RoundUp(size, kAlignment);
    auto best = free_.end();
    for (auto it = free_.begin(); it != free_.end(); ++it) {
      if (it->second >= size && (best == free_.end() || it->second < best->second)) best = it;
    }
    if (best == free_.end()) return Grow(size) ? Allocate(size) : nullptr;
    const auto [address, room] = *best;
    free_.erase(best);
    if (room > size) free_[address + size] = room - size;
    used_[address] = size;
    in_use_ += size;
    largest_ = std::max(largest_, size);
    return reinterpret_cast<void*>(address);
  }

  void Free(void* data) override {
    auto it = free_.insert(used_.extract(reinterpret_cast<CUdeviceptr>(data))).position;
    in_use_ -= it->second;
    if (it != free_.begin() && Join(std::prev(it)))
      it = std::prev(free_.upper_bound(reinterpret_cast<CUdeviceptr>(data)));
    Join(it);
  }

  void* AllocateConstant(std::size_t size) override {
    return reinterpret_cast<void*>(FromDriver(size));
  }

  void ClearStatistics() { largest_ = 0; }
  pjrt::MemoryStats Statistics() const {
    std::size_t largest_free = 0;
    for (const auto& [address, size] : free_) largest_free = std::max(largest_free, size);
    return {.in_use = static_cast<std::int64_t>(in_use_),
            .largest = {static_cast<std::int64_t>(largest_), true},
            .largest_free = {static_cast<std::int64_t>(largest_free), true},
            .in_pools = {static_cast<std::int64_t>(in_pools_), true}};
  }

 private:
  struct Block {
    CUdeviceptr address;
    std::size_t size;
    CUmemGenericAllocationHandle handle;
  };
  using Ranges = std::map<CUdeviceptr, std::size_t>;

  // With the next one, if that follows at once in the same pool.
  bool Join(Ranges::iterator it) {
    const auto next = std::next(it);
    if (next == free_.end() || it->first + it->second != next->first ||
        std::ranges::count(blocks_, next->first, &Block::address) > 0) {
      return false;
    }
    it->second += next->second;
    free_.erase(next);
    return true;
  }

  // 0 if there is no memory.
  CUdeviceptr FromDriver(std::size_t size) {
    Block block{0, RoundUp(size, kPage), 0};
    const CUmemLocation device{CU_MEM_LOCATION_TYPE_DEVICE, 0};
    const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = device};
    if ((maps_ ? cuMemCreate(&block.handle, block.size, &properties, 0)
               : cuMemAlloc(&block.address, size)) != CUDA_SUCCESS) {
      return 0;
    }
    if (maps_) {
      const CUmemAccessDesc access{device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
      Must(cuMemAddressReserve(&block.address, block.size, kPage, 0, 0));
      Must(cuMemMap(block.address, block.size, 0, block.handle, 0));
      Must(cuMemSetAccess(block.address, block.size, &access, 1));
    }
    return blocks_.emplace_back(block).address;
  }

  bool Grow(std::size_t wanted) {
    while (next_pool_ < wanted) next_pool_ *= 2;
    const std::size_t left = (limit_ - in_pools_) / kAlignment * kAlignment;
    const std::size_t size = preallocates_ ? left : std::min(next_pool_, left);
    const CUdeviceptr address = size >= wanted ? FromDriver(size) : 0;
    if (address == 0) return false;
    free_[address] = size;
    in_pools_ += size;
    next_pool_ *= 2;
    return true;
  }

  bool preallocates_ = true;
  bool maps_ = true;
  std::size_t limit_ = 0;
  std::size_t next_pool_ = kPage;
  std::size_t in_pools_ = 0;
  std::size_t in_use_ = 0;
  std::size_t largest_ = 0;
  std::vector<Block> blocks_;
  Ranges free_;
  Ranges used_;
};

Allocator& TheAllocator() {
  static auto& allocator = *new Allocator;
  return allocator;
}

Array& ArrayOf(void* arguments) {
  return *static_cast<Array*>(static_cast<Query<>*>(arguments)->object);
}

void* Answer(void* arguments, auto result) {
  static_cast<Query<decltype(result)>*>(arguments)->result = result;
  return nullptr;
}

void* Delete(void* arguments) {
  Array& array = ArrayOf(arguments);
  if (!std::exchange(array.deleted, true)) TheAllocator().Free(array.data);
  return nullptr;
}

struct Api {
  Api() {
    const auto set = [&](Slot slot, pjrt::Function function) {
      functions[static_cast<std::size_t>(slot)] = function;
    };
    const auto nothing = [](void* /*arguments*/) -> void* { return nullptr; };
    set(Slot::kEventDestroy, nothing);
    set(Slot::kEventError, nothing);
    set(Slot::kClientCreate, [](void* arguments) -> void* {
      auto& create = *static_cast<pjrt::ClientCreate*>(arguments);
      TheAllocator().Open({create.options, create.option_count});
      create.client = &TheAllocator();
      return nullptr;
    });
    set(Slot::kClientDestroy, [](void* /*arguments*/) -> void* {
      TheAllocator().Close();
      return nullptr;
    });
    set(Slot::kClientDevices, [](void* arguments) {
      static void* const kDevice = &TheAllocator();
      return Answer(arguments, pjrt::Devices{&kDevice, 1});
    });
    set(Slot::kDeviceMemoryStats,
        [](void* arguments) { return Answer(arguments, TheAllocator().Statistics()); });
    set(Slot::kDeviceClearMemoryStats, [](void* /*arguments*/) -> void* {
      TheAllocator().ClearStatistics();
      return nullptr;
    });
    set(Slot::kExecute, [](void* arguments) -> void* {
      (*static_cast<Computation*>(static_cast<pjrt::Execute*>(arguments)->executable))();
      return nullptr;
    });
    set(Slot::kBufferDelete, Delete);
    set(Slot::kBufferDestroy, [](void* arguments) -> void* {
      Delete(arguments);
      delete &ArrayOf(arguments);
      return nullptr;
    });
    set(Slot::kBufferSize,
        [](void* arguments) { return Answer(arguments, ArrayOf(arguments).size); });
    set(Slot::kBufferIsDeleted,
        [](void* arguments) { return Answer(arguments, ArrayOf(arguments).deleted); });
    // An array is its own event.
    set(Slot::kBufferReadyEvent,
        [](void* arguments) { return Answer(arguments, static_cast<void*>(&ArrayOf(arguments))); });
    set(Slot::kEventIsReady,
        [](void* arguments) { return Answer(arguments, ArrayOf(arguments).ready); });
    set(Slot::kBufferAddress, [](void* arguments) {
      if (!ArrayOf(arguments).ready) std::abort();
      return Answer(arguments, ArrayOf(arguments).data);
    });
  }

  pjrt::Table table{{sizeof(Api)}, {}, 0, 115};
  std::array<pjrt::Function, 138> functions{};
};

}  // namespace
}  // namespace simgpu

simgpu::XlaAllocator* simgpuXlaAllocator() { return &simgpu::TheAllocator(); }

extern "C" [[gnu::visibility("default")]] const forefetch::pjrt::Table* GetPjrtApi() {
  static const simgpu::Api kApi;
  return &kApi.table;
}
