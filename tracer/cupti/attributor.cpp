#include "tracer/cupti/attributor.h"

#include <algorithm>
#include <utility>

namespace forefetch::tracer {
namespace {

// Kernel times are GPU readings converted to the host's clock, and fault times are not.
constexpr std::uint64_t kClockSkewNs = 20'000;
// How many earlier-started intervals may still be running: a GPU runs up to 128 kernels at once.
constexpr int kMaxConcurrent = 128;
// More kernels than the driver lets a program have queued.
constexpr std::uint64_t kMaxQueued = 16384;
// How long to wait for a record that has reason to be absent, and for one that has none.
constexpr std::chrono::seconds kShortWait{1};
constexpr std::chrono::seconds kLongWait{30};

std::uint64_t TimeOf(const Attributor::Held& held) {
  return std::visit([](const auto& event) { return event.time_ns; }, held);
}

Processor DeviceOf(const Attributor::Held& held) {
  if (const auto* fault = std::get_if<GpuFault>(&held)) return fault->device;
  const auto& migration = std::get<Migration>(held);
  return migration.cause == MigrationCause::kEviction ? migration.source : migration.destination;
}

// Starts the wait on the first call.
auto Waited(Attributor::HostTime& since, Attributor::HostTime now) {
  if (since == Attributor::HostTime{}) since = now;
  return now - since;
}

}  // namespace

void Attributor::Submitted(std::uint32_t correlation, LaunchIndex launch, Expect expect,
                           std::uint64_t time_ns) {
  if (calls_.size() == kMaxCalls) {
    numbers_.erase(calls_.front().correlation);
    calls_.pop_front();
    first_open_ = std::max(first_open_, ++first_call_);
  }
  if (expect == Expect::kRecord) ++kernels_;
  // Driver calls made by one runtime call share its id, and only one record may come for all.
  if (const auto known = numbers_.find(correlation); known != numbers_.end()) {
    calls_[known->second - first_call_].open = false;
  }
  numbers_.insert_or_assign(correlation, first_call_ + calls_.size());
  calls_.push_back({correlation, expect, true, launch, time_ns, kernels_, {}});
}

LaunchIndex Attributor::Close(std::uint32_t correlation) {
  const auto number = numbers_.find(correlation);
  if (number == numbers_.end()) {
    ++unmatched_records_;
    return kNoLaunch;
  }
  Call& call = calls_[number->second - first_call_];
  call.open = false;
  overtaken_before_ = std::max(overtaken_before_, number->second);
  kernels_accounted_ = std::max(kernels_accounted_, call.kernels);
  return call.launch;
}

void Attributor::Ran(Processor device, std::uint64_t start_ns, std::uint64_t end_ns,
                     Culprit culprit) {
  std::deque<Interval>& intervals = intervals_[device];
  intervals.insert(std::ranges::upper_bound(intervals, start_ns, {}, &Interval::start_ns),
                   {start_ns, end_ns, culprit});
  if (intervals.size() > kMaxIntervals) intervals.pop_front();
}

void Attributor::Settle(HostTime now, absl::FunctionRef<void(const Held&)> release) {
  GiveUpOnLostCalls(now);
  const bool any_open = first_open_ < first_call_ + calls_.size();
  std::size_t excess = overfull() ? held_.size() - kMaxHeld / 2 : 0;
  std::vector<Waiting> kept;
  for (Waiting& waiting : held_) {
    const Match match = Find(waiting.held);
    const bool may_yet_come =
        any_open && calls_[first_open_ - first_call_].time_ns <= TimeOf(waiting.held);
    // With no match, wait a little even so: a graph's call closes at its first kernel's record.
    const bool final =
        !may_yet_come && (match.interval != nullptr || Waited(waiting.since, now) >= kShortWait);
    if (match.inside || final || excess > 0) {
      Release(waiting.held, match, release);
      if (excess > 0) --excess;
    } else {
      kept.push_back(waiting);
    }
  }
  held_ = std::move(kept);
}

void Attributor::SettleAll(absl::FunctionRef<void(const Held&)> release) {
  for (Waiting& waiting : std::exchange(held_, {})) {
    Release(waiting.held, Find(waiting.held), release);
  }
}

void Attributor::Finished(std::uint32_t correlation) {
  const auto number = numbers_.find(correlation);
  if (number == numbers_.end()) return;
  kernels_finished_ = std::max(kernels_finished_, calls_[number->second - first_call_].kernels);
}

Attributor::Progress Attributor::progress() const {
  return {.finished = std::max(kernels_finished_, kernels_ - std::min(kernels_, kMaxQueued)),
          .reported = std::max(kernels_accounted_, unmatched_records_)};
}

void Attributor::GiveUpOnLostCalls(HostTime now) {
  bool all_closed = true;
  for (std::uint64_t number = first_open_; number < first_call_ + calls_.size(); ++number) {
    Call& call = calls_[number - first_call_];
    const bool overtaken = number < overtaken_before_;
    const bool certain = call.expect == Expect::kRecord;
    const auto waited = Waited(call.waiting_since, now);
    if ((overtaken && !certain) || waited >= (certain ? kLongWait : kShortWait)) call.open = false;
    all_closed = all_closed && !call.open;
    if (all_closed) first_open_ = number + 1;
  }
}

Attributor::Match Attributor::Find(const Held& held) const {
  const auto device = intervals_.find(DeviceOf(held));
  if (device == intervals_.end()) return {};
  const std::deque<Interval>& intervals = device->second;
  const std::uint64_t time = TimeOf(held);
  const auto next = std::ranges::upper_bound(intervals, time, {}, &Interval::start_ns);

  // Of those running, the latest to start is the likeliest to be touching new pages.
  auto earlier = next;
  for (int i = 0; i < kMaxConcurrent && earlier != intervals.begin(); ++i) {
    if ((--earlier)->end_ns > time) return {&*earlier, true};
  }
  // In a gap, prefer what is about to start: a kernel cannot end with its faults unserved.
  if (next != intervals.end() && next->start_ns - time <= kClockSkewNs) return {&*next, false};
  if (next != intervals.begin() && time - std::prev(next)->end_ns <= kClockSkewNs) {
    return {&*std::prev(next), false};
  }
  return {};
}

void Attributor::Release(Held& held, Match match, absl::FunctionRef<void(const Held&)> release) {
  if (match.interval != nullptr) {
    std::visit([&](auto& event) { event.culprit = match.interval->culprit; }, held);
  }
  release(held);
}

}  // namespace forefetch::tracer
