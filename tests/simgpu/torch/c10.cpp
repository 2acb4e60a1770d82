#include "tests/simgpu/torch/c10.h"

namespace c10 {
namespace {

// The allocator's lock guards it.
constinit Tally heard;

}  // namespace

void reportMemoryUsageToProfiler(void* address, std::int64_t size, std::size_t allocated,
                                 std::size_t reserved, Device device) {
  heard.Add(address, size, allocated, reserved, device);
}

Tally Heard() { return heard; }

}  // namespace c10
