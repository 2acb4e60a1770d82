// Keeps forefetch's own addresses out of the program's next launches.
//
// Many kernels take a large struct that the caller fills only in part, so their arguments hold
// whatever the stack last held. A region's start that was left there would name its first tensor,
// which in a language model is the embedding, and keep that on the card.
#pragma once

#include <array>
#include <cstring>

#include "absl/cleanup/cleanup.h"

namespace forefetch {

[[gnu::noinline]] inline void WipeStack() noexcept {
  std::array<char, 8192> below;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  explicit_bzero(below.data(), below.size());
}

[[gnu::noinline]] auto InOwnFrame(auto body) noexcept { return body(); }

auto WithCleanStack(auto body) noexcept {
  const absl::Cleanup wipe = WipeStack;
  return InOwnFrame(body);
}

}  // namespace forefetch
