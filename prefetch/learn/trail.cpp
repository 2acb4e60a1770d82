#include "prefetch/learn/trail.h"

#include <algorithm>
#include <vector>

namespace forefetch {
namespace {

constexpr std::size_t kLongestTrail = 1 << 17;
constexpr std::size_t kPlacesPerUnit = 8;
constexpr Trail::Index kAlwaysNear = 3;
constexpr Trail::Index kApproach = 8;

}  // namespace

void Trail::Append(UnitId unit, Bytes size, Tick tick, bool birth) {
  if (visits_.size() == kLongestTrail) {
    if (const auto it = places_.find(visits_.front().unit);
        it != places_.end() && it->second.front() == first_) {
      it->second.erase(it->second.begin());
      if (it->second.empty()) places_.erase(it);
    }
    if (anchor_ == first_) anchor_.reset();
    visits_.pop_front();
    ++first_;
  }
  visits_.push_back({unit, tick, now_.bytes, birth});
  auto& places = places_[unit];
  if (places.size() == kPlacesPerUnit) places.erase(places.begin());
  places.push_back(now_.index);
  now_ = {now_.index + 1, now_.bytes + size};
}

void Trail::Elapse(double ns) {
  if (!visits_.empty()) visits_.back().ns += ns;
}

bool Trail::Near(Index from, Index to, Bytes tolerance) const {
  return to - from <= kAlwaysNear ||
         (*this)[to].bytes_before - (*this)[from + 1].bytes_before <= tolerance;
}

bool Trail::Advance(UnitId unit, Bytes tolerance) {
  const auto it = places_.find(unit);
  if (!anchor_ || it == places_.end()) return false;
  const auto ahead = std::ranges::upper_bound(it->second, *anchor_);
  if (ahead != it->second.end() && Near(*anchor_, *ahead, tolerance)) {
    anchor_ = *ahead;
    return true;
  }
  return ahead != it->second.begin() && Near(*std::prev(ahead), *anchor_, tolerance);
}

bool Trail::Jump(UnitId unit) {
  const auto it = places_.find(unit);
  if (it == places_.end()) return false;
  std::vector<UnitId> recent;
  for (Index i = std::max(first_, now_.index - kApproach); i < now_.index; ++i)
    recent.push_back((*this)[i].unit);
  int best = 0;
  for (const Index place : it->second) {
    int alike = 0;
    for (Index i = std::max(first_, place - kApproach); i < place; ++i)
      alike += std::ranges::count(recent, (*this)[i].unit) > 0 ? 1 : 0;
    if (alike < best) continue;
    best = alike;
    anchor_ = place;
  }
  return true;
}

std::optional<Trail::Index> Trail::Next(UnitId unit, Bytes tolerance) const {
  const auto it = places_.find(unit);
  if (!anchor_ || it == places_.end()) return std::nullopt;
  const auto ahead = std::ranges::upper_bound(it->second, *anchor_);
  if (ahead != it->second.begin() && Near(*std::prev(ahead), *anchor_, tolerance) &&
      !Near(it->second.back(), now_.index - 1, 2 * tolerance)) {
    return anchor_;
  }
  return ahead != it->second.end() ? std::optional(*ahead) : std::nullopt;
}

Bytes Trail::Interval(UnitId unit) const {
  const auto it = places_.find(unit);
  if (it == places_.end()) return now_.bytes;
  const auto& places = it->second;
  absl::InlinedVector<Bytes, 3> waits;
  for (std::size_t i = places.size() - 1; i > 0 && waits.size() < 3; --i) {
    const Visit& earlier = (*this)[places[i - 1]];
    if (!earlier.birth) waits.push_back((*this)[places[i]].bytes_before - earlier.bytes_before);
  }
  std::ranges::sort(waits);
  const Bytes usual = waits.empty() ? 0 : waits[(waits.size() - 1) / 2];
  return std::max(usual, now_.bytes - (*this)[places.back()].bytes_before);
}

Bytes Trail::BytesUntil(Index index) const {
  return index > next() ? (*this)[index].bytes_before - (*this)[next()].bytes_before : 0;
}

Tick Trail::LaunchesUntil(Index index) const {
  return index >= next() ? std::max<Tick>((*this)[index].tick - (*this)[next() - 1].tick, 1) : 1;
}

}  // namespace forefetch
