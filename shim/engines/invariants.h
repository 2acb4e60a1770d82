// Checks that debug and sanitizer builds make of an engine's own bookkeeping.
#pragma once

#include <cstdlib>
#include <source_location>

#include "base/log.h"

namespace forefetch {

inline constexpr bool kCheckInvariants = FOREFETCH_CHECK_INVARIANTS;

inline void Invariant(bool holds, const char* what,
                      std::source_location at = std::source_location::current()) {
  if (!kCheckInvariants || holds) return;
  Warn("%s:%u: it no longer holds that %s", at.file_name(), at.line(), what);
  std::abort();
}

}  // namespace forefetch
