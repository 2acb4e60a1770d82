// The codec on the host, a value at a time. It shares only format.h with the kernels.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "shim/engines/pinned/codec/format.h"

namespace simgpu::reference {

using forefetch::codec::Layout;
using forefetch::codec::Tally;

// Whole pages, wherever each of them lies.
class Paged {
 public:
  Paged() = default;
  explicit Paged(std::span<std::byte> bytes);

  void Append(std::byte* page) { pages_.at(count_++) = page; }
  std::uint32_t size() const { return count_ * forefetch::codec::kPageBytes; }
  void Read(std::uint32_t offset, std::span<std::byte> to) const;
  void Write(std::uint32_t offset, std::span<const std::byte> from) const;

 private:
  std::array<std::byte*, forefetch::codec::kMostPages> pages_{};
  std::uint32_t count_ = 0;
};

// These do what the kernels of the same names do.
void Sample(const Paged& raw, Tally& tally);
void Pack(const Paged& packed, const Paged& raw, Layout layout, Tally& tally);
void Unpack(const Paged& raw, const Paged& packed, Layout layout);
void Compare(const Paged& raw, const Paged& packed, Layout layout, Tally& tally);

}  // namespace simgpu::reference
