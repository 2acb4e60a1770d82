// How the managed engine turns hints into prefetches, ordered against kernels by events alone.
#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "prefetch/model/engine_traits.h"
#include "shim/cuda/launch_gate.h"
#include "shim/engines/managed/managed_engine.h"
#include "shim/engines/moves.h"

namespace forefetch::managed {
namespace {

// Prefetches are joined or cut to about this size. Larger ones would hold up whatever waits for
// their first bytes: a kernel, or a fetch that needs the room.
constexpr Bytes kPrefetchBytes = MiB(32);
constexpr std::size_t kMostDepartures = 1 << 14;
constexpr auto kLongestWaitForPrefetch = std::chrono::seconds(5);

// Passes the ranges to `emit` in order, in batches of at most kPrefetchBytes, with each one's size.
void ForEachBatch(const std::vector<Range>& ranges, auto emit) {
  std::vector<Range> batch;
  Bytes bytes = 0;
  for (Range rest : ranges) {
    while (rest.size > 0) {
      const Bytes part = std::min(rest.size, kPrefetchBytes - bytes);
      batch.push_back({rest.address, part});
      rest = {rest.address + part, rest.size - part};
      bytes += part;
      if (bytes == kPrefetchBytes) emit(std::exchange(batch, {}), std::exchange(bytes, 0));
    }
  }
  if (bytes > 0) emit(std::move(batch), bytes);
}

}  // namespace

Costs ManagedEngine::MoveCosts() const {
  Costs costs = kManagedTraits.costs;
  if (options_.read_mostly) costs.dirty_share = 0;
  return costs;
}

void ManagedEngine::Locate(Unit& unit, Whereabouts whereabouts) {
  if (unit.whereabouts == Whereabouts::kCard) card_bytes_ -= unit.range.size;
  unit.whereabouts = whereabouts;
  if (unit.whereabouts == Whereabouts::kCard) card_bytes_ += unit.range.size;
}

void ManagedEngine::Arrange(const Plan& plan) {
  const absl::MutexLock lock(&mutex_);
  if (stopped_) return;
  if (!inbound_) {
    outbound_ = std::make_unique<PrefetchQueue>(
        setup_.context, CUmemLocation{CU_MEM_LOCATION_TYPE_HOST, 0}, "ff-evict");
    inbound_ = std::make_unique<PrefetchQueue>(
        setup_.context, CUmemLocation{CU_MEM_LOCATION_TYPE_DEVICE, setup_.device}, "ff-fetch");
  }
  Flush();
  // Without a plan, or through pointers that no launch shows, faults move units unseen.
  const bool tracked = std::exchange(planned_, true) &&
                       std::ranges::count(plan.cycle.uses, Evidence::kFault, &Use::evidence) == 0;
  absl::flat_hash_set<UnitId> in_plan;
  for (const Plan::Unit& unit : plan.units) in_plan.insert(unit.id);
  for (const auto& [address, id] : by_address_) {
    Unit& unit = units_.at(id);
    if (!tracked) Locate(unit, Whereabouts::kUnknown);
    if (!in_plan.contains(id) && !capturing_) QueueEviction(unit);
  }
}

void ManagedEngine::StandDown() {
  const absl::MutexLock lock(&mutex_);
  Flush();
  planned_ = false;
  arrivals_.clear();
}

void ManagedEngine::Bring(UnitId unit, Tick due) {
  const absl::MutexLock lock(&mutex_);
  if (Unit* found = replaying() ? Find(unit) : nullptr) QueueBring(*found, due);
}

void ManagedEngine::Evict(UnitId unit, Tick due) {
  const absl::MutexLock lock(&mutex_);
  Unit* found = replaying() ? Find(unit) : nullptr;
  if (found == nullptr) return;
  found->outlook.Expect(due);
  QueueEviction(*found);
}

void ManagedEngine::Commit() {
  const absl::MutexLock lock(&mutex_);
  Flush();
}

void ManagedEngine::QueueEviction(Unit& unit) {
  if (unit.whereabouts == Whereabouts::kHost) return;
  if (unit.whereabouts == Whereabouts::kCard) {
    // Evictions go out first, which would undo the order of these two hints.
    if (std::erase(arriving_, &unit) == 0 && KeepsResidentSet() && !options_.read_mostly) {
      ProcessCounters().bytes_to_host += unit.range.size;
    }
  }
  Locate(unit, Whereabouts::kHost);
  leaving_.push_back(&unit);
}

void ManagedEngine::QueueBring(Unit& unit, Tick due) {
  unit.outlook.Expect(due);
  if (unit.whereabouts == Whereabouts::kCard) return;
  // Left to itself, the driver would make room by evicting its oldest pages: the resident set.
  while (card_bytes_ + unit.range.size > CapacityLocked()) {
    Unit* victim = nullptr;
    for (const auto& [address, id] : by_address_) {
      Unit& other = units_.at(id);
      if (other.whereabouts == Whereabouts::kCard && other.outlook.last_use() < now_ &&
          (victim == nullptr || other.outlook.Distance(now_) > victim->outlook.Distance(now_))) {
        victim = &other;
      }
    }
    if (victim == nullptr) break;
    QueueEviction(*victim);
    missed_ += Granularity::kPage;
  }
  if (unit.whereabouts == Whereabouts::kHost) ProcessCounters().bytes_to_gpu += unit.range.size;
  ++ProcessCounters().prefetches;
  Locate(unit, Whereabouts::kCard);
  arriving_.push_back(&unit);
}

std::vector<Range> ManagedEngine::Coalesce(std::vector<Range> ranges) const {
  std::ranges::sort(ranges, {}, &Range::address);
  std::vector<Range> joined;
  for (const Range& range : ranges) {
    // One prefetch cannot span two of the driver's allocations.
    if (!joined.empty() && joined.back().end() == range.address &&
        !pool_.StartsBlock(range.address)) {
      joined.back().size += range.size;
    } else {
      joined.push_back(range);
    }
  }
  return joined;
}

void ManagedEngine::Flush() {
  if (!leaving_.empty()) FlushEvictions();
  if (!arriving_.empty()) FlushBrings();
}

void ManagedEngine::FlushEvictions() {
  const std::vector<Unit*> units = std::exchange(leaving_, {});
  std::vector<Range> ranges;
  PrefetchQueue::Job first;
  for (Unit* unit : units) {
    ranges.push_back(unit->range);
    std::ranges::move(unit->mentions.Mark(), std::back_inserter(first.after_work));
    unit->mentions.Clear();
    // A unit that leaves unused must not overtake its own arrival.
    if (unit->arrival.valid()) first.after_jobs.push_back(std::exchange(unit->arrival, {}));
  }
  // The launch that a plan evicts after may have reached the unit through a stored pointer.
  if (latest_lane_) first.after_work.push_back(latest_lane_->Mark());
  // A prefetch to the host leaves a duplicated page on the card, so those are left to the driver.
  const bool by_driver = !KeepsResidentSet() || options_.read_mostly;
  ForEachBatch(Coalesce(std::move(ranges)), [&](std::vector<Range> batch, Bytes bytes) {
    PrefetchQueue::Job job = std::exchange(first, {});
    if (!by_driver) job.ranges = std::move(batch);
    last_eviction_ = outbound_->Push(std::move(job));
    departures_.push_back({bytes, last_eviction_});
    departing_bytes_ += bytes;
  });
  for (Unit* unit : units) unit->departure = last_eviction_;
  if (departures_.size() > kMostDepartures) AwaitRoom(CapacityLocked());
  if (options_.read_mostly && KeepsResidentSet()) RefreshResidents();
}

// The driver drops its oldest pages, so everything that should stay is made young again.
void ManagedEngine::RefreshResidents() {
  std::vector<Range> ranges;
  for (auto& [id, unit] : units_) {
    if (unit.whereabouts == Whereabouts::kCard && std::ranges::count(arriving_, &unit) == 0) {
      ranges.push_back(unit.range);
    }
  }
  last_fetch_ = inbound_->Push({.ranges = Coalesce(std::move(ranges))});
}

// Holds later fetches back until enough evictions have ended for `held` bytes to fit.
void ManagedEngine::AwaitRoom(Bytes held) {
  Ticket ticket;
  for (; !departures_.empty() && held + departing_bytes_ > CapacityLocked();
       departures_.pop_front()) {
    departing_bytes_ -= departures_.front().bytes;
    ticket = departures_.front().ticket;
  }
  if (ticket.valid()) fetch_after_.push_back(std::move(ticket));
}

void ManagedEngine::FlushBrings() {
  const std::vector<Unit*> units = std::exchange(arriving_, {});
  Bytes held = card_bytes_;
  for (const Unit* unit : units) held -= unit->range.size;
  for (auto first = units.begin(); first != units.end();) {
    // Units due at different launches share a prefetch if they adjoin. The first waits for all.
    const Tick due = (*first)->outlook.due();
    std::vector<Range> ranges;
    Bytes bytes = 0;
    auto last = first;
    for (; last != units.end(); ++last) {
      Unit& unit = **last;
      const bool adjoins = !ranges.empty() && ranges.back().end() == unit.range.address;
      if (unit.outlook.due() != due && (!adjoins || bytes + unit.range.size > kPrefetchBytes))
        break;
      ranges.push_back(unit.range);
      bytes += unit.range.size;
      if (unit.departure.valid()) fetch_after_.push_back(std::exchange(unit.departure, {}));
    }
    ForEachBatch(Coalesce(std::move(ranges)), [&](std::vector<Range> batch, Bytes size) {
      AwaitRoom(held += size);
      last_fetch_ = inbound_->Push({std::move(batch), {}, std::exchange(fetch_after_, {})});
    });
    for (; first != last; ++first) (*first)->arrival = last_fetch_;
    arrivals_.insert(std::ranges::upper_bound(arrivals_, due, {}, &Arrival::due),
                     {due, last_fetch_});
  }
}

CUresult ManagedEngine::Acquire(const Work& work) {
  std::vector<Ticket> tickets;
  {
    const absl::MutexLock lock(&mutex_);
    now_ = std::max(now_, work.tick);
    clock_.Note(work.index, work.tick);
    for (const Need& need : work.needs) {
      if (Unit* unit = Find(need.unit)) unit->outlook.Used(now_, need.next_use);
    }
    if (!replaying()) return CUDA_SUCCESS;
    for (const Need& need : work.needs) {
      Unit* unit = Find(need.unit);
      if (unit == nullptr || unit->whereabouts == Whereabouts::kCard) continue;
      // A unit that has never been located is new, and so was beyond the reach of any hint.
      if (unit->whereabouts == Whereabouts::kHost) {
        missed_ += unit->range.size;
        ReportMiss(work, unit->allocation, unit->range.size, tracer::Now());
      }
      QueueBring(*unit, now_);
    }
    Flush();
    for (const Need& need : work.needs) {
      Unit* unit = Find(need.unit);
      if (unit == nullptr) continue;
      if (need.next_use != kNever) unit->outlook.Expect(need.next_use);
      if (unit->arrival.valid()) tickets.push_back(std::exchange(unit->arrival, {}));
    }
    // What is due but not named is reached through stored pointers.
    for (; !arrivals_.empty() && arrivals_.front().due <= now_; arrivals_.pop_front()) {
      tickets.push_back(arrivals_.front().ticket);
    }
  }
  for (const Ticket& ticket : tickets) {
    if (ticket.wait_for(kLongestWaitForPrefetch) != std::future_status::ready) break;
    ticket.get().HoldBack(work.stream);
  }
  return CUDA_SUCCESS;
}

void ManagedEngine::Release(const Work& work) {
  const absl::MutexLock lock(&mutex_);
  latest_lane_ = lanes_.Of(work.stream);
  latest_lane_->NoteLaunch();
  for (const Need& need : work.needs) {
    if (Unit* unit = Find(need.unit)) unit->mentions.Add(latest_lane_);
  }
}

}  // namespace forefetch::managed
