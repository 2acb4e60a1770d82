#include "prefetch/plan/spread.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

namespace forefetch {
namespace {

// The total is corrected first where the choice strays most, in these multiples of a unit's size.
constexpr std::array kStrays = {4.0, 2.0, 1.0, 0.0};
constexpr double kBandPerTolerance = 0.4;
// The less reluctant candidates suffice if they leave some choice among them.
constexpr double kLeastSupply = 1.3;

// The share of the pass that has gone by at the middle of each candidate.
std::vector<double> Positions(std::span<const Candidate> candidates) {
  std::vector<double> positions;
  double elapsed = 0;
  for (const Candidate& candidate : candidates) {
    positions.push_back(elapsed + (static_cast<double>(candidate.weight) / 2));
    elapsed += static_cast<double>(candidate.weight);
  }
  for (double& position : positions) position /= elapsed;
  return positions;
}

int Reluctance(std::span<const Candidate> candidates, Bytes wanted) {
  for (int reluctance = 0; reluctance < Candidate::kMostReluctance; ++reluctance) {
    Bytes supply = 0;
    for (const Candidate& candidate : candidates)
      supply += candidate.reluctance <= reluctance || candidate.chosen ? candidate.size : 0;
    if (static_cast<double>(supply) >= kLeastSupply * static_cast<double>(wanted))
      return reluctance;
  }
  return Candidate::kMostReluctance;
}

class Spreader {
 public:
  Spreader(std::span<Candidate> candidates, Bytes wanted)
      : candidates_(candidates),
        positions_(Positions(candidates)),
        wanted_(wanted),
        reluctance_(Reluctance(candidates, wanted)) {
    for (const Candidate& candidate : candidates) total_ += candidate.chosen ? candidate.size : 0;
  }

  // Visits each candidate with how far ahead of an even choice it would be, were it chosen, and
  // flips those for which the visit says so.
  void Sweep(auto flips) {
    double so_far = 0;
    for (std::size_t i = 0; i < candidates_.size(); ++i) {
      Candidate& candidate = candidates_[i];
      const auto size = static_cast<double>(candidate.size);
      const double lead = so_far + (size / 2) - (static_cast<double>(wanted_) * positions_[i]);
      if (!candidate.fixed && flips(candidate, lead)) {
        candidate.chosen = !candidate.chosen;
        total_ += candidate.chosen ? candidate.size : -candidate.size;
      }
      so_far += candidate.chosen ? size : 0;
    }
  }

  // A reluctant candidate will do where no other has been near for a while.
  bool Eligible(const Candidate& candidate, double lead) const {
    return candidate.reluctance <= reluctance_ ||
           (candidate.reluctance < Candidate::kMostReluctance &&
            -lead > static_cast<double>(candidate.weight + largest_));
  }
  bool short_of_wanted() const { return total_ < wanted_; }
  bool Spares(const Candidate& candidate) const { return total_ >= wanted_ + candidate.size; }

 private:
  std::span<Candidate> candidates_;
  const std::vector<double> positions_;
  const Bytes wanted_;
  const int reluctance_;
  const Bytes largest_ =
      candidates_.empty() ? 0 : std::ranges::max(candidates_, {}, &Candidate::weight).weight;
  Bytes total_ = 0;
};

}  // namespace

void Spread(std::span<Candidate> candidates, Bytes wanted, Bytes tolerance) {
  Spreader spreader(candidates, wanted);
  const auto correct_total = [&] {
    for (const double strays : kStrays) {
      spreader.Sweep([&](const Candidate& candidate, double lead) {
        const double least = strays * static_cast<double>(candidate.size);
        return candidate.chosen ? lead > least && spreader.Spares(candidate)
                                : -lead > least && spreader.short_of_wanted() &&
                                      spreader.Eligible(candidate, lead);
      });
    }
  };
  correct_total();
  double stray = 0;
  spreader.Sweep([&](const Candidate& candidate, double lead) {
    if (candidate.reluctance < Candidate::kMostReluctance) stray = std::max(stray, std::abs(lead));
    return false;
  });
  if (stray > static_cast<double>(tolerance)) {
    const double band = kBandPerTolerance * static_cast<double>(tolerance);
    spreader.Sweep([&](const Candidate& candidate, double lead) {
      return candidate.chosen ? lead > band : -lead > band && spreader.Eligible(candidate, lead);
    });
    correct_total();
  }
  for (int most = 0; most <= Candidate::kMostReluctance; ++most) {
    spreader.Sweep([&](const Candidate& candidate, double /*lead*/) {
      return !candidate.chosen && spreader.short_of_wanted() && candidate.reluctance <= most;
    });
  }
}

}  // namespace forefetch
