// The order in which a program has visited its units, and so a forecast that needs no cycle.
#pragma once

#include <deque>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "prefetch/model/use.h"

namespace forefetch {

// The program is taken to be repeating the stretch that follows the anchor. An allocation counts as
// a visit, so a model's first pass repeats its loading.
class Trail {
 public:
  using Index = std::int64_t;

  // A moment, by the visits and their bytes before it. Scratch memory does not move this clock.
  struct Mark {
    Index index = 0;
    Bytes bytes = 0;
  };
  struct Visit {
    UnitId unit;
    Tick tick;
    Bytes bytes_before;
    bool birth;
    double ns = 0;  // The GPU's time until the next visit.
  };

  void Append(UnitId unit, Bytes size, Tick tick, bool birth);
  void Elapse(double ns);
  void Forget(UnitId unit) { places_.erase(unit); }

  // Call these before `Append`. The first moves the anchor on, if the unit was expected about now.
  // Visits may be out of order by `tolerance` bytes.
  bool Advance(UnitId unit, Bytes tolerance);
  // Moves it to the earlier visit of the unit whose approach was most like the present one.
  bool Jump(UnitId unit);
  void LoseAnchor() { anchor_.reset(); }

  // The forecast is the visits from `next()` to `now().index`. It is empty without an anchor.
  Index next() const { return anchor_ ? *anchor_ + 1 : now_.index; }
  Mark now() const { return now_; }
  const Visit& operator[](Index index) const { return visits_[index - first_]; }
  // Where the forecast first has the unit. One that was passed over a moment ago is still due.
  std::optional<Index> Next(UnitId unit, Bytes tolerance) const;
  // The bytes of the trail for which the unit usually waits, or has now waited if that is more.
  Bytes Interval(UnitId unit) const;
  // From the start of the forecast.
  Bytes BytesUntil(Index index) const;
  Tick LaunchesUntil(Index index) const;

 private:
  bool Near(Index from, Index to, Bytes tolerance) const;

  std::deque<Visit> visits_;
  Index first_ = 0;
  Mark now_;
  std::optional<Index> anchor_;
  absl::flat_hash_map<UnitId, absl::InlinedVector<Index, 4>> places_;  // The latest, ascending.
};

}  // namespace forefetch
