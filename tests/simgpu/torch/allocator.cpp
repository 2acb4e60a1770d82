#include "tests/simgpu/torch/allocator.h"

#include <iterator>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "tests/simgpu/flags.h"

namespace simgpu {
namespace {

constexpr std::size_t kMiB = 1 << 20;
constexpr std::size_t kGrain = 512;
constexpr std::size_t kLargestSmall = kMiB;
constexpr std::size_t kSmallSegment = 2 * kMiB;
constexpr std::size_t kSharedSegment = 20 * kMiB;
constexpr std::size_t kOwnSegmentFrom = 10 * kMiB;

constexpr std::size_t RoundUp(std::size_t size, std::size_t unit) {
  return (size + unit - 1) / unit * unit;
}

void Check(cudaError_t error) {
  if (error != cudaSuccess) Fail("caching allocator", cudaGetErrorString(error));
}

// Blocks pass only between requests that agree on all of this.
struct Pool {
  int number = 0;  // 0 is the ordinary one.
  cudaStream_t stream = nullptr;
  bool small = false;
  auto operator<=>(const Pool&) const = default;
};

struct Block {
  Pool pool;
  std::size_t size = 0;
  char* segment = nullptr;
  std::size_t segment_size = 0;
  bool allocated = false;
  std::set<cudaStream_t> users;     // From RecordStream.
  std::vector<cudaEvent_t> events;  // What its reuse waits for.

  bool reusable() const { return !allocated && users.empty() && events.empty(); }
};

class Allocator final : public CachingAllocator {
 public:
  void* Allocate(std::size_t bytes, cudaStream_t stream) override {
    if (bytes == 0) return nullptr;
    const std::lock_guard lock(mutex_);
    if (capturing_.empty()) Reclaim(false);
    const std::size_t size = RoundUp(bytes, kGrain);
    const auto captured = capturing_.find(stream);
    const Pool pool{captured == capturing_.end() ? 0 : captured->second, stream,
                    size <= kLargestSmall};
    char* address = BestFit(pool, size);
    if (address == nullptr) address = NewSegment(pool, size);
    Block& block = blocks_.at(address);
    const std::size_t rest = block.size - size;
    if (pool.small ? rest >= kGrain : size < max_split_size_ && rest > kLargestSmall) {
      block.size = size;
      (blocks_[address + size] = block).size = rest;
    }
    block.allocated = true;
    allocated_ += block.size;
    Report(address, static_cast<std::int64_t>(block.size), kDevice);
    return address;
  }

  void Free(void* tensor) override {
    if (tensor == nullptr) return;
    const std::lock_guard lock(mutex_);
    const auto found = Find(tensor);
    Block& block = found->second;
    const std::size_t size = block.size;
    block.allocated = false;
    allocated_ -= size;
    if (capturing_.empty()) RecordEvents(block);
    if (block.reusable()) Merge(found);
    Report(tensor, -static_cast<std::int64_t>(size), kDevice);
  }

  void RecordStream(void* tensor, cudaStream_t stream) override {
    const std::lock_guard lock(mutex_);
    Block& block = Find(tensor)->second;
    if (stream != block.pool.stream) block.users.insert(stream);
  }

  void EmptyCache() override {
    const std::lock_guard lock(mutex_);
    if (!capturing_.empty()) return;
    Reclaim(true);
    std::erase_if(blocks_, [this](const auto& entry) {
      const Block& block = entry.second;
      if (!block.reusable() || block.size != block.segment_size ||
          private_pools_.contains(block.pool.number)) {
        return false;
      }
      Check(cudaFree(block.segment));
      reserved_ -= block.size;
      return true;
    });
  }

  void SetMaxSplitSize(std::size_t bytes) override {
    const std::lock_guard lock(mutex_);
    if (bytes <= kSharedSegment) Fail("max_split_size", "must be above 20 MiB");
    max_split_size_ = bytes;
  }

  void BeginPool(int pool, cudaStream_t stream) override {
    const std::lock_guard lock(mutex_);
    private_pools_.insert(pool);
    capturing_[stream] = pool;
  }
  void EndPool(cudaStream_t stream) override {
    const std::lock_guard lock(mutex_);
    capturing_.erase(stream);
  }
  void ReleasePool(int pool) override {
    const std::lock_guard lock(mutex_);
    private_pools_.erase(pool);
  }

  void Report(void* address, std::int64_t size, c10::Device device) override {
    const std::lock_guard lock(mutex_);
    said_.Add(address, size, allocated_, reserved_, device);
    c10::reportMemoryUsageToProfiler(address, size, allocated_, reserved_, device);
  }
  c10::Tally Said() override {
    const std::lock_guard lock(mutex_);
    return said_;
  }
  c10::Tally Heard() override {
    const std::lock_guard lock(mutex_);
    return c10::Heard();
  }
  std::size_t Reserved() override {
    const std::lock_guard lock(mutex_);
    return reserved_;
  }

 private:
  using Blocks = std::map<char*, Block>;
  static constexpr c10::Device kDevice{c10::kCuda, 0};

  Blocks::iterator Find(void* tensor) {
    const auto found = blocks_.find(static_cast<char*>(tensor));
    if (found == blocks_.end() || !found->second.allocated) {
      Fail("caching allocator", "not a live tensor");
    }
    return found;
  }

  char* BestFit(const Pool& pool, std::size_t size) const {
    const Blocks::value_type* best = nullptr;
    for (const auto& entry : blocks_) {
      const Block& block = entry.second;
      if (!block.reusable() || block.pool != pool || block.size < size) continue;
      if (best == nullptr || block.size < best->second.size) best = &entry;
    }
    const std::size_t too_large = size < max_split_size_ ? max_split_size_ : size + kSharedSegment;
    return best != nullptr && best->second.size < too_large ? best->first : nullptr;
  }

  char* NewSegment(const Pool& pool, std::size_t request) {
    std::size_t size = RoundUp(request, kSmallSegment);
    if (!pool.small && request < kOwnSegmentFrom) size = kSharedSegment;
    void* memory = nullptr;
    // A capture forbids cudaMalloc in any other mode.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    Check(cudaThreadExchangeStreamCaptureMode(&mode));
    if (cudaMalloc(&memory, size) != cudaSuccess) {
      cudaGetLastError();
      EmptyCache();
      Check(cudaMalloc(&memory, size));
    }
    Check(cudaThreadExchangeStreamCaptureMode(&mode));
    auto* segment = static_cast<char*>(memory);
    blocks_[segment] = {.pool = pool, .size = size, .segment = segment, .segment_size = size};
    reserved_ += size;
    return segment;
  }

  static void RecordEvents(Block& block) {
    for (cudaStream_t stream : std::exchange(block.users, {})) {
      cudaEvent_t& event = block.events.emplace_back();
      Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
      Check(cudaEventRecord(event, stream));
    }
  }

  // Takes back the freed blocks that other streams have finished with.
  void Reclaim(bool wait) {
    for (auto next = blocks_.begin(); next != blocks_.end(); ++next) {
      Block& block = next->second;
      if (block.allocated || block.reusable()) continue;
      RecordEvents(block);  // If it was freed during a capture.
      std::erase_if(block.events, [wait](cudaEvent_t event) {
        const cudaError_t state = wait ? cudaEventSynchronize(event) : cudaEventQuery(event);
        if (state == cudaErrorNotReady) return false;
        Check(state);
        Check(cudaEventDestroy(event));
        return true;
      });
      if (block.reusable()) next = Merge(next);
    }
  }

  // Joins a reusable block with its like on either side, and returns the whole.
  Blocks::iterator Merge(Blocks::iterator middle) {
    const auto join = [this](Blocks::iterator first) {
      const auto second = std::next(first);
      if (second == blocks_.end() || first->second.segment != second->second.segment ||
          !first->second.reusable() || !second->second.reusable()) {
        return false;
      }
      first->second.size += second->second.size;
      blocks_.erase(second);
      return true;
    };
    join(middle);
    if (middle == blocks_.begin()) return middle;
    const auto before = std::prev(middle);
    return join(before) ? before : middle;
  }

  std::recursive_mutex mutex_;  // Held during reports, as PyTorch's is.
  Blocks blocks_;
  std::map<cudaStream_t, int> capturing_;
  std::set<int> private_pools_;
  std::size_t max_split_size_ = SIZE_MAX;
  std::size_t allocated_ = 0;
  std::size_t reserved_ = 0;
  c10::Tally said_;
};

}  // namespace
}  // namespace simgpu

simgpu::CachingAllocator* simgpuCachingAllocator() {
  static auto* const kAllocator = new simgpu::Allocator;
  return kAllocator;
}
