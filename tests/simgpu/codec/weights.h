// Seeded bytes that look like a model's weights.
#pragma once

#include <bit>
#include <cstdint>
#include <span>

namespace simgpu {

enum class Dtype : std::uint8_t { kBf16, kFp32, kFp16, kNoise };

// The word at `index` of a tensor. Mantissas are noise, and exponents fall off as a bell curve's
// do: each is half as common as the one above it.
constexpr std::uint64_t WeightWord(Dtype dtype, std::uint64_t seed, std::uint64_t index) {
  const auto mix = [](std::uint64_t word) {
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9;
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB;
    return word ^ (word >> 31);
  };
  std::uint64_t word = mix((seed << 32) + index + 0x9E3779B97F4A7C15);
  if (dtype == Dtype::kNoise) return word;
  const std::uint64_t draws = mix(word);
  const bool half = dtype == Dtype::kFp16;
  const int step = dtype == Dtype::kFp32 ? 32 : 16;
  for (int lead = step - 16; lead < 64; lead += step) {
    const int fall = std::countr_zero((draws >> lead) | 1024U);
    const int at = lead + (half ? 10 : 7);
    word &= ~(std::uint64_t{half ? 31U : 255U} << at);
    word |= static_cast<std::uint64_t>((half ? 10 : 122) - fall) << at;
  }
  return word;
}

inline void FillWithWeights(std::span<std::uint64_t> words, Dtype dtype, std::uint64_t seed,
                            std::uint64_t first = 0) {
  for (std::uint64_t& word : words) word = WeightWord(dtype, seed, first++);
}

}  // namespace simgpu
