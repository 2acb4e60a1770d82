// Keeps track of where in a cycle the live program is.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "prefetch/model/use.h"

namespace forefetch {

// The follower steers by landmarks: cues that had not been seen for long compared with those
// around them, such as a layer's weights. Between landmarks it counts launches. Scratch memory and
// kernels may therefore vary freely, and no single stray cue can move it far.
class Follower {
 public:
  explicit Follower(const Cycle& cycle);

  // Takes one launch's uses. Returns true if the position jumped instead of moving on.
  bool Step(std::span<const Use> uses);

  // The latest launch's tick in the cycle, plus the cycle's length for each lap. -1 at first.
  Tick position() const { return position_; }
  // Landmarks met in order since the last jump or loss.
  std::int64_t streak() const { return streak_; }
  // Whether the program seems to have left the cycle.
  bool lost() const;

 private:
  struct Landmark {
    UnitId cue;
    Tick tick;
    Tick wait;  // Since the cue's previous appearance.
  };
  struct Cue {
    std::vector<Tick> ticks;
    std::vector<std::size_t> landmarks;
    Tick last_seen = -kNever;
  };

  bool IsCue(const Use& use) const;
  const Landmark& At(std::size_t index) const { return landmarks_[index % landmarks_.size()]; }
  Tick TickOf(std::size_t index) const;
  // The landmark for `cue` within a few of `from`, or `kNone`. One that follows a longer wait than
  // `longest_wait` does not count: the live cue is then just a repeat.
  std::size_t Match(std::size_t from, UnitId cue, Tick longest_wait) const;
  bool ExpectedHere(const Cue& cue) const;
  bool Surprise(const Cue& cue, UnitId id, Tick wait);

  static constexpr std::size_t kNone = -1;

  Tick length_;
  Evidence cue_kind_ = Evidence::kArgument;
  std::vector<Landmark> landmarks_;
  absl::flat_hash_map<UnitId, Cue> cues_;

  Tick launches_ = 0;
  Tick position_ = -1;
  std::size_t next_ = 0;  // The landmark expected next, counted through the laps.
  std::int64_t streak_ = 0;
  Tick surprises_ = 0;  // Since the last landmark.
  Tick overdue_ = 0;    // Launches with cues since the next landmark was due.

  // A second guess at the position, which takes over once several surprises agree with it.
  std::size_t rival_next_ = kNone;
  int rival_streak_ = 0;
};

}  // namespace forefetch
