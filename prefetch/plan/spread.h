// Chooses units to stream so that their bytes are spread evenly over a pass.
#pragma once

#include <span>

#include "prefetch/model/use.h"

namespace forefetch {

struct Candidate {
  static constexpr int kMostReluctance = 2;

  UnitId unit{};
  Bytes size = 0;
  Bytes weight = 0;    // Its share of the pass.
  int reluctance = 0;  // It is taken only if the less reluctant ones do not suffice.
  bool chosen = false;
  bool fixed = false;  // It stays as it is.
};

// Changes `chosen` to come to at least `wanted` bytes, and little more. Each change is a transfer,
// so nothing else changes unless the choice is somewhere more than `tolerance` bytes ahead of or
// behind an even one.
void Spread(std::span<Candidate> candidates, Bytes wanted, Bytes tolerance);

}  // namespace forefetch
