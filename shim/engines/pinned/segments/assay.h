// What samples of a segment have shown: how it packs, and whether it stays as it is.
#pragma once

#include <algorithm>
#include <optional>

#include "prefetch/model/packing.h"
#include "shim/engines/pinned/codec/codec.h"

namespace forefetch::pinned {

// Only a hint: kernels may write while a sample is taken, and packing checks its own result.
class Assay {
 public:
  // For new or freed memory. A sample might overtake the kernel that fills it, and scratch memory
  // is not worth one.
  static Assay Young(Tick now) {
    Assay assay;
    assay.due_ = now + kLaunchesOfYouth;
    return assay;
  }

  // A segment is sampled when it is used, and ever more seldom.
  bool Due(Tick now) const { return now >= due_; }

  void Take(const codec::Tally& tally, Bytes size, Tick now) {
    if (!fingerprint_) {
      since_ = now;
    } else if (*fingerprint_ != tally.fingerprint) {
      NoteChange(now);
    }
    fingerprint_ = tally.fingerprint;
    Correct(Packing::Estimate(tally, size), size);
    unchanged_for_ = now - since_;
    due_ = now + std::max(unchanged_for_ / 2, kLeastWait << std::min(2 * changes_, kMostDoublings));
  }
  // The checksum has found it changed.
  void NoteChange(Tick now) {
    if (changes_++ == 0) due_ = now;
    since_ = now;
    unchanged_for_ = 0;
    fingerprint_.reset();
  }
  // An attempt has shown the true size.
  void Correct(Packing packing, Bytes size) {
    packing_ = WorthPacking(packing.stored, size) ? std::optional(packing) : std::nullopt;
  }
  // The driver has failed an attempt, so there is to be none for a long while.
  void GiveUp(Tick now) {
    packing_.reset();
    due_ = now + (kLeastWait << kMostDoublings);
  }

  // Nothing if it gains little.
  const std::optional<Packing>& packing() const { return packing_; }
  Tick unchanged_for() const { return unchanged_for_; }
  bool has_changed() const { return changes_ > 0; }

 private:
  static constexpr Tick kLeastWait = 4;
  static constexpr Tick kLaunchesOfYouth = 256;
  static constexpr std::int64_t kMostDoublings = 10;

  std::optional<Packing> packing_;
  std::optional<std::uint32_t> fingerprint_;
  std::int64_t changes_ = 0;
  Tick since_ = 0;
  Tick unchanged_for_ = 0;
  Tick due_ = 0;
};

}  // namespace forefetch::pinned
