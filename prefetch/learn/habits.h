// What has been seen of one unit's visits: how long they last, and how densely they read it.
#pragma once

#include <optional>

#include "absl/container/inlined_vector.h"
#include "prefetch/learn/trail.h"

namespace forefetch {

// A visit is a run of uses that follows a long wait, as a layer's weights get once in a pass.
class Stay {
 public:
  Stay() = default;
  // Allocation begins a first visit, which says nothing of the later ones.
  Stay(Trail::Mark born, Tick now) : began_(born), latest_(born), began_at_(now), used_at_(now) {}

  void Begin(Trail::Mark mark, Tick now);
  void Continue(Trail::Mark mark, Tick now);

  // Whether the launch at `now` or a later one is likely to be part of the same visit.
  bool Lasts(Trail::Mark mark, Tick now) const;
  bool newborn() const { return newborn_; }
  Tick used_at() const { return used_at_; }
  Trail::Mark began() const { return began_; }
  Trail::Mark latest() const { return latest_; }

 private:
  Trail::Mark began_;
  Trail::Mark latest_;
  Tick began_at_ = 0;
  Tick used_at_ = 0;
  Tick longest_pause_ = 0;
  std::optional<Tick> previous_length_;
  bool newborn_ = true;
};

// The kernels that read a large unit, from which follows what leaving it far would cost.
class Reads {
 public:
  void BeginVisit();
  void Note(const Use& use);

  // The time of a visit's reads from host memory. Nothing if that is unknown.
  std::optional<double> FarNs(const FarTimes& times) const;
  // The first kernel of the latest visit; and that of the one before, if it was another.
  std::optional<FarTimes::key_type> Reader() const;
  std::optional<FarTimes::key_type> FormerReader() const;
  // From now on a kernel that has not been timed is guessed at, from those that have.
  void TakeAsSparse(const FarTimes& times);
  // Forgets the reads so far. One sparse visit will no longer be evidence enough.
  void TakeAsDense();

 private:
  struct Read {
    FarTimes::key_type key;
    KernelKey kernel;
    std::uint8_t scale;
    double shares;  // Of the extent's time, summed over the launches.
  };
  using List = absl::InlinedVector<Read, 2>;
  struct Precedent {
    double ns;
    std::uint8_t scale;
  };

  std::optional<double> Guess(const Read& read, const FarTimes& times) const;
  std::optional<double> Sum(const List& reads, const FarTimes& times) const;

  List current_;
  List previous_;
  std::optional<Precedent> precedent_;
  bool wary_ = false;
};

}  // namespace forefetch
