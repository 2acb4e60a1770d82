// Chooses units to stream so that their bytes are spread evenly over the time of a pass.
#pragma once

#include <span>

#include "prefetch/model/use.h"

namespace forefetch {

struct Candidate {
  static constexpr int kMostReluctance = 2;

  UnitId unit{};
  Bytes size = 0;
  double duration = 0;  // Until the next candidate's use, on any one scale.
  bool timed = false;   // Otherwise it is taken to last as long as others of its `weight`.
  Bytes weight = 0;
  int reluctance = 0;  // It is taken only if the less reluctant ones do not suffice.
  bool chosen = false;
  bool fixed = false;  // It stays as it is.
};

// Changes `chosen` to come to at least `wanted` bytes, and little more. Each change is a transfer,
// so nothing else changes unless the choice is somewhere more than `tolerance` bytes ahead of or
// behind an even one.
void Spread(std::span<Candidate> candidates, Bytes wanted, Bytes tolerance);

}  // namespace forefetch
