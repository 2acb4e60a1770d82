// Figures that depend on the card and on forefetch. They go to stderr, where tests read them.
#pragma once

#include <unistd.h>

#include "tests/programs/scenario.h"

namespace sample {

inline void Measure(const std::string& name, std::uint64_t value) {
  std::fprintf(stderr, "measure %s %llu\n", name.c_str(), static_cast<unsigned long long>(value));
}

// Under either engine.
inline std::uint64_t HostBytes() {
  return Simulated("pinned_bytes") + Simulated("managed_host_bytes");
}

// Measures the mean of so many calls of `step`.
inline void MeasureSteps(int steps, auto step) {
  const auto read = [] {
    return std::array{std::pair{"to_gpu", Simulated("bytes_to_gpu")},
                      std::pair{"to_host", Simulated("bytes_to_host")},
                      std::pair{"far", Simulated("far_bytes")},
                      std::pair{"prefetches", Summary("prefetches")}};
  };
  const auto before = read();
  for (int i = 0; i < steps; ++i) step();
  const auto after = read();
  for (std::size_t i = 0; i < after.size(); ++i) {
    Measure(after[i].first, (after[i].second - before[i].second) / steps);
  }
}

// Leaves time to learn the model's loop, and measures a step.
inline void MeasureSteady(const Model& model) {
  model.Run(14);
  MeasureSteps(4, [&] { model.Run(1); });
  Measure("streamed", Summary("streamed_bytes"));
}

// Gives background work about two seconds to make `done()` true, while a few kernels run.
inline void Await(const Buffer scratch, cudaStream_t stream, auto done) {
  for (int poll = 0; poll < 200 && !done(); ++poll) {
    Stir(scratch, scratch, stream);
    Ok(cudaDeviceSynchronize());
    usleep(10'000);
  }
}

}  // namespace sample
