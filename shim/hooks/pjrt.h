// Stands between JAX and its CUDA plugin, to learn where its arrays lie.
#pragma once

namespace forefetch::hooks {

inline constexpr const char* kPjrtEntry = "GetPjrtApi";

// Our function in place of the one that was found by that name, or null to leave it alone.
void* BindPjrt(void* found) noexcept;

}  // namespace forefetch::hooks
