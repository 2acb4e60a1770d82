#include "tracer/cupti/clock.h"

#include <atomic>

#include "base/platform.h"
#include "tracer/cupti/cupti_api.h"

namespace forefetch::tracer {
namespace {

std::atomic<const CuptiApi*> clock_source{nullptr};

}  // namespace

void SetClock(const CuptiApi* cupti) noexcept { clock_source = cupti; }

std::uint64_t Now() noexcept {
  std::uint64_t time = 0;
  const CuptiApi* cupti = clock_source.load(std::memory_order_acquire);
  if (cupti != nullptr && cupti->GetTimestamp(&time) == CUPTI_SUCCESS) return time;
  return static_cast<std::uint64_t>(WallClockNow());
}

}  // namespace forefetch::tracer
