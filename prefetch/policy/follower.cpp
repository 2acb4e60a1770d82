#include "prefetch/policy/follower.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"

namespace forefetch {
namespace {

constexpr std::size_t kNeighbourhood = 32;  // Cues among which a landmark must stand out.
constexpr Tick kProminence = 4;
constexpr std::size_t kSkippable = 2;  // Missing landmarks that need no jump.
constexpr int kAgreeingSurprises = 3;
constexpr Tick kSurprisesUntilLost = 32;
constexpr Tick kLeastOverdueUntilLost = 256;
constexpr Tick kDrift = 4;

// Whether faults alone reveal so much of the cycle that arguments cannot be steered by.
bool LedByFaults(const Cycle& cycle) {
  Bytes named = 0;
  Bytes faulted = 0;
  absl::flat_hash_set<std::pair<UnitId, Evidence>> seen;
  for (const Use& use : cycle.uses) {
    if (!use.touches_memory() || !seen.emplace(use.unit, use.evidence).second) continue;
    (use.evidence == Evidence::kFault ? faulted : named) += use.size;
  }
  return faulted > named;
}

}  // namespace

Follower::Follower(const Cycle& cycle) : length_(cycle.length) {
  if (LedByFaults(cycle)) cue_kind_ = Evidence::kSignature;
  std::vector<Landmark> all;
  for (const Use& use : cycle.uses) {
    if (!IsCue(use)) continue;
    std::vector<Tick>& ticks = cues_[use.unit].ticks;
    if (!ticks.empty() && ticks.back() == use.tick) continue;
    all.push_back({use.unit, use.tick, ticks.empty() ? 0 : use.tick - ticks.back()});
    ticks.push_back(use.tick);
  }
  std::vector<Tick> longest((all.size() / kNeighbourhood) + 1);
  for (std::size_t i = 0; i < all.size(); ++i) {
    Landmark& cue = all[i];
    if (cue.wait == 0) cue.wait = cue.tick + length_ - cues_[cue.cue].ticks.back();
    longest[i / kNeighbourhood] = std::max(longest[i / kNeighbourhood], cue.wait);
  }
  const std::size_t groups = longest.size();
  for (std::size_t i = 0; i < all.size(); ++i) {
    const std::size_t group = i / kNeighbourhood;
    const Tick around = std::max(
        {longest[(group + groups - 1) % groups], longest[group], longest[(group + 1) % groups]});
    if (all[i].wait * kProminence < around) continue;
    cues_[all[i].cue].landmarks.push_back(landmarks_.size());
    landmarks_.push_back(all[i]);
  }
}

bool Follower::IsCue(const Use& use) const { return use.evidence == cue_kind_; }

Tick Follower::TickOf(std::size_t index) const {
  return (static_cast<Tick>(index / landmarks_.size()) * length_) + At(index).tick;
}

std::size_t Follower::Match(std::size_t from, UnitId cue, Tick longest_wait) const {
  const Tick same_launch = TickOf(from + kSkippable);
  for (std::size_t index = from; TickOf(index) <= same_launch; ++index) {
    if (At(index).cue == cue && At(index).wait <= longest_wait) return index;
  }
  return kNone;
}

bool Follower::ExpectedHere(const Cue& cue) const {
  const Tick from = (position_ + (kDrift * length_) - kDrift) % length_;
  const auto it = std::ranges::lower_bound(cue.ticks, from);
  return (it != cue.ticks.end() ? *it : cue.ticks.front() + length_) <= from + (2 * kDrift);
}

bool Follower::Surprise(const Cue& cue, UnitId id, Tick wait) {
  if (cue.landmarks.empty()) return false;
  std::size_t index = rival_next_ == kNone ? kNone : Match(rival_next_, id, wait * kProminence);
  if (index != kNone) {
    ++rival_streak_;
  } else {
    const std::size_t lap = next_ - (next_ % landmarks_.size());
    const auto it = std::ranges::lower_bound(cue.landmarks, next_ - lap);
    index = lap + (it != cue.landmarks.end() ? *it : cue.landmarks.front() + landmarks_.size());
    if (At(index).wait > wait * kProminence) return false;  // Scratch, between its landmarks.
    rival_streak_ = 1;
  }
  ++surprises_;
  rival_next_ = index + 1;
  if (rival_streak_ < kAgreeingSurprises) return false;
  position_ = TickOf(index);
  next_ = index + 1;
  rival_next_ = kNone;
  streak_ = 0;
  overdue_ = 0;
  return true;
}

bool Follower::Step(std::span<const Use> uses) {
  ++launches_;
  if (landmarks_.empty()) {
    ++position_;
    return false;
  }
  const Tick before = position_;
  const bool landmark_due = position_ + 1 >= TickOf(next_);
  if (!landmark_due) ++position_;

  bool jumped = false;
  bool has_cue = false;
  bool has_stranger = false;
  for (const Use& use : uses) {
    if (!IsCue(use)) continue;
    has_cue = true;
    const auto found = cues_.find(use.unit);
    if (found == cues_.end()) {
      has_stranger = true;
      continue;
    }
    Cue& cue = found->second;
    const Tick wait = std::min(launches_ - std::exchange(cue.last_seen, launches_), length_);
    const std::size_t index = cue.landmarks.empty() ? kNone : Match(next_, use.unit, wait * 2);
    if (index != kNone && TickOf(index) - before <= 1 + (At(index).wait / 2)) {
      position_ = TickOf(index);
      next_ = index + 1;
      ++streak_;
      surprises_ = 0;
      overdue_ = 0;
      rival_next_ = kNone;
    } else if (!ExpectedHere(cue)) {
      jumped |= Surprise(cue, use.unit, wait);
    }
  }
  if (position_ == before && landmark_due && has_cue) {
    ++overdue_;
    if (has_stranger && overdue_ > length_ / 16) ++surprises_;
  }
  if (lost()) streak_ = 0;
  return jumped;
}

bool Follower::lost() const {
  return surprises_ >= kSurprisesUntilLost ||
         overdue_ >= std::max(length_ / 2, kLeastOverdueUntilLost);
}

}  // namespace forefetch
