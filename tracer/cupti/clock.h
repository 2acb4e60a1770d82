// The clock that every event is stamped with.
#pragma once

#include <cstdint>

namespace forefetch::tracer {

// Nanoseconds on CUPTI's clock while we hold CUPTI, so that host and GPU events line up. Otherwise
// CLOCK_REALTIME, which is also CUPTI's default.
std::uint64_t Now() noexcept;

struct CuptiApi;
// Makes Now() read the clock of `cupti`, which is never destroyed, or with null the system's.
void SetClock(const CuptiApi* cupti) noexcept;

}  // namespace forefetch::tracer
