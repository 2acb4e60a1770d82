#include "prefetch/learn/habits.h"

#include <algorithm>
#include <cmath>

namespace forefetch {
namespace {

// A unit that this many kernels read in one visit is scratch memory.
constexpr std::size_t kMostReaders = 8;
constexpr int kLargerScales = 4;

}  // namespace

void Stay::Begin(Trail::Mark mark, Tick now) {
  if (!std::exchange(newborn_, false)) previous_length_ = used_at_ - began_at_;
  began_ = latest_ = mark;
  began_at_ = used_at_ = now;
  longest_pause_ = 0;
}

void Stay::Continue(Trail::Mark mark, Tick now) {
  longest_pause_ = std::max(longest_pause_, now - used_at_);
  latest_ = mark;
  used_at_ = now;
}

bool Stay::Lasts(Trail::Mark mark, Tick now) const {
  if (used_at_ >= now) return true;
  if (previous_length_ && used_at_ <= began_at_ + *previous_length_)
    return now <= began_at_ + *previous_length_;
  return mark.index == latest_.index || now - used_at_ <= 2 * longest_pause_;
}

void Reads::BeginVisit() { previous_ = std::exchange(current_, {}); }

void Reads::Note(const Use& use) {
  const auto known = std::ranges::find(current_, use.far_key(), &Read::key);
  if (known != current_.end()) {
    known->shares += use.far_share();
  } else if (current_.size() < kMostReaders) {
    current_.push_back({use.far_key(), use.kernel, use.scale, use.far_share()});
  }
}

// At worst, a kernel's reads grow in proportion to the other tensors that it is given.
std::optional<double> Reads::Guess(const Read& read, const FarTimes& times) const {
  if (!precedent_) return std::nullopt;
  double ns =
      precedent_->ns * std::pow(Use::kScaleStep, std::max(read.scale - precedent_->scale, 0));
  for (std::uint8_t scale = 0; scale <= read.scale + kLargerScales; ++scale) {
    const auto time = times.find({Use::Reader(read.kernel, scale), read.key.second});
    if (time == times.end()) continue;
    const int steps = std::max(read.scale - scale, 0);
    ns = std::min(ns, time->second * read.shares * std::pow(Use::kScaleStep, steps));
  }
  return ns;
}

std::optional<double> Reads::Sum(const List& reads, const FarTimes& times) const {
  if (reads.empty() || reads.size() == kMostReaders) return std::nullopt;
  double sum = 0;
  for (const Read& read : reads) {
    const auto time = times.find(read.key);
    const auto ns = time != times.end() ? time->second * read.shares : Guess(read, times);
    if (!ns) return std::nullopt;
    sum += *ns;
  }
  return sum;
}

std::optional<FarTimes::key_type> Reads::Reader() const {
  return current_.empty() ? std::nullopt : std::optional(current_.front().key);
}

std::optional<FarTimes::key_type> Reads::FormerReader() const {
  if (current_.empty() || previous_.empty() || previous_.front().key == current_.front().key)
    return std::nullopt;
  return previous_.front().key;
}

std::optional<double> Reads::FarNs(const FarTimes& times) const {
  const std::optional<double> latest = Sum(current_.empty() ? previous_ : current_, times);
  if (!latest || !wary_) return latest;
  const std::optional<double> earlier = Sum(previous_, times);
  return earlier ? std::max(latest, earlier) : std::nullopt;
}

void Reads::TakeAsSparse(const FarTimes& times) {
  const List& reads = current_.empty() ? previous_ : current_;
  if (const std::optional<double> ns = Sum(reads, times))
    precedent_ = {*ns, std::ranges::max(reads, {}, &Read::scale).scale};
}

void Reads::TakeAsDense() {
  current_.clear();
  previous_.clear();
  precedent_.reset();
  wary_ = true;
}

}  // namespace forefetch
