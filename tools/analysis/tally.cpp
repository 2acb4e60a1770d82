#include "tools/analysis/tally.h"

#include <algorithm>
#include <limits>

namespace forefetch {

SpanSums::SpanSums(const ProfileIndex& index) : end_ns_(index.end_ns()) {
  for (const std::vector<Span>* spans : {&index.steps(), &index.ranges()}) {
    for (const Span& span : *spans) {
      launches_.edges.insert(launches_.edges.end(), {span.first_launch, span.end_launch});
      times_.edges.insert(times_.edges.end(), {span.start_ns, EndOf(span)});
    }
  }
  for (Axis* axis : {&launches_, &times_}) {
    std::ranges::sort(axis->edges);
    axis->edges.erase(std::ranges::unique(axis->edges).begin(), axis->edges.end());
    axis->below.resize(axis->edges.size() + 1);
  }
}

void SpanSums::Add(tracer::LaunchIndex launch, std::uint64_t time_ns, const Tally& tally) {
  const bool by_launch = launch != tracer::kNoLaunch;
  Axis& axis = by_launch ? launches_ : times_;
  const auto next = std::ranges::upper_bound(axis.edges, by_launch ? launch : time_ns);
  axis.below[next - axis.edges.begin()] += tally;
}

void SpanSums::Finish() {
  for (Axis* axis : {&launches_, &times_}) {
    for (std::size_t i = 1; i < axis->below.size(); ++i) axis->below[i] += axis->below[i - 1];
  }
}

Tally SpanSums::Of(const Span& span) const {
  Tally tally = launches_.Between(span.first_launch, span.end_launch);
  return tally += times_.Between(span.start_ns, EndOf(span));
}

// A span that lasts to the end of the profile includes its last event.
std::uint64_t SpanSums::EndOf(const Span& span) const {
  const bool open = span.end_ns == end_ns_ && span.end_launch == tracer::kNoLaunch;
  return open ? std::numeric_limits<std::uint64_t>::max() : span.end_ns;
}

Tally SpanSums::Axis::Between(std::uint64_t first, std::uint64_t end) const {
  if (end <= first) return {};
  Tally tally = below[std::ranges::lower_bound(edges, end) - edges.begin()];
  return tally -= below[std::ranges::lower_bound(edges, first) - edges.begin()];
}

}  // namespace forefetch
