#include "prefetch/policy/pilot.h"

#include <algorithm>
#include <bit>

#include "base/counters.h"
#include "base/log.h"
#include "prefetch/model/identity.h"
#include "prefetch/plan/packed_choice.h"

namespace forefetch {
namespace {

constexpr Tick kLeastSearchInterval = 8;
constexpr Tick kLongestSearchInterval = 1 << 16;
constexpr std::size_t kUsesPerLesson = 1 << 14;
constexpr absl::Duration kLongestWait = absl::Seconds(3);
constexpr std::size_t kDormantPlans = 3;
constexpr std::int64_t kStreakToResume = 12;
constexpr std::int64_t kLongestPatience = 64;
constexpr std::int64_t kLapsWorthAPlan = 4;
// Misses are tolerated up to this fraction of what the plan moves.
constexpr Bytes kMissTolerance = 20;
constexpr Bytes kFlawTolerance = 36;
// One lap may miss up to this fraction by chance: stale pointers in arguments come and go.
constexpr Bytes kChanceMisses = 5;
// A warm start allows this long for loading the model and for a first step that is unlike the rest.
constexpr Tick kLoadingCycles = 2;
constexpr Tick kLongestLoading = 8192;
// Lessons, laps and the engine's own upkeep wait for no more launches than this.
constexpr Tick kMostLeeway = 32;
constexpr std::size_t kMostNewcomers = 1 << 16;

// Whether packing would now save much more than the plan knew (1), much less (-1), or neither.
int ChangeInSaving(const Plan& plan, const Packables& packables) {
  const Bytes saving = PossibleSaving(plan, packables);
  const Bytes much = plan.capacity / 24;
  if (saving > plan.possible_saving + much) return 1;
  return saving + much < plan.possible_saving ? -1 : 0;
}

}  // namespace

Pilot::Pilot(Setup setup)
    : setup_(std::move(setup)),
      learner_(setup_.keeps_resident_set),
      improviser_(setup_.take_census) {}

bool Pilot::WarmStart(Cycle cycle, const Survey& survey) {
  Learner::Outcome outcome = learner_.PlanRecorded(std::move(cycle), survey);
  if (!outcome.replayer) return false;
  Adopt(std::move(outcome));
  unproven_warm_start_ = true;
  loaded_by_ = now_ + std::min(kLoadingCycles * active_->plan().cycle.length, kLongestLoading);
  return true;
}

Moves Pilot::ForgetWarmStart() {
  Moves moves;
  if (!unproven_warm_start_) return moves;
  StandDown(moves);
  dormant_.clear();
  return moves;
}

void Pilot::Stop() {
  stopped_ = true;
  learner_.Stop();
}

void Pilot::OnAllocate(UnitId unit, Bytes size) {
  improviser_.OnAllocate(unit, size, now_);
  changed_at_ = now_;
  leeway_ = 0;
  if (MayBeLoading(now_) && newcomers_.size() < kMostNewcomers) newcomers_.push_back(unit);
}

void Pilot::OnDeath(UnitId unit) {
  improviser_.OnDeath(unit);
  leeway_ = 0;
  died_at_.insert_or_assign(unit, now_);
}

void Pilot::OnFree(UnitId unit) {
  improviser_.OnFree(unit);
  leeway_ = 0;
  died_at_.erase(unit);
  if (now_ > 0 && recent_.size() < 2 * kUsesPerLesson) {
    recent_.push_back({now_, unit, 0, {}, Evidence::kFree});
  }
}

Moves Pilot::Notice(const Readings& readings) {
  readings_ = readings;
  leeway_ = 0;
  Moves moves;
  if (active_ && !readings.pressed) {
    Verbose("launch %lld: memory fits again", static_cast<long long>(now_));
    StandDown(moves);
  }
  if (!readings.pressed) {
    moves.stand_down |= improviser_.steering();
    improviser_.Rest();
  }
  return moves;
}

bool Pilot::MayImprovise() const {
  return setup_.take_census && setup_.keeps_resident_set && readings_.pressed &&
         readings_.steerable;
}

void Pilot::Improvise(Moves& moves, Tick next, Bytes incoming) {
  if (active_) return;
  if (!MayImprovise()) {
    if (!improviser_.steering()) return;
    moves.stand_down = true;
    improviser_.Yield(nullptr);
  } else if (improviser_.steering() || moves.stand_down ||
             readings_.live + incoming > readings_.capacity) {
    if (!improviser_.steering()) Verbose("launch %lld: improvising", static_cast<long long>(now_));
    improviser_.Steer(moves, next, readings_, incoming);
  }
}

Moves Pilot::MakeWay(Bytes size, const Readings& readings) {
  Moves moves = Notice(readings);
  if (improviser_.steering()) Improvise(moves, now_, size);
  return moves;
}

std::span<const Use> Pilot::Note(KernelKey kernel, double ns, std::span<const Need> needs) {
  const std::size_t first = recent_.size();
  unassigned_ns_ += ns;
  for (const Need& need : needs) {
    const auto death = died_at_.extract(need.unit);
    const auto dead_for =
        static_cast<std::int32_t>(death ? std::min<Tick>(now_ + 1 - death.mapped(), INT32_MAX) : 0);
    recent_.push_back({now_, need.unit, need.size, kernel,
                       need.doubtful ? Evidence::kDoubtful : Evidence::kArgument, need.extent,
                       need.scale, dead_for, static_cast<float>(std::exchange(unassigned_ns_, 0))});
  }
  if (setup_.sees_faults)
    recent_.push_back(Signature(now_, kernel, std::span(recent_).subspan(first)));
  return std::span(recent_).subspan(first);
}

Moves Pilot::BeforeLaunch(KernelKey kernel, double ns, std::span<Need> needs,
                          const Readings& readings) {
  if (std::exchange(await_learner_, false)) learner_.AwaitOutcome(kLongestWait);
  Moves moves = Notice(readings);
  if (lesson_at_ >= 0) TakeOutcome();

  const std::span<const Use> uses = Note(kernel, ns, needs);
  const bool misjudged = readings.pressed && improviser_.Observe(uses, ns, now_, readings);
  Follow(uses, moves);
  if (active_ && misjudged && MayImprovise()) {
    Verbose("launch %lld: far data is read densely", static_cast<long long>(now_));
    StandDown(moves);
  }
  Improvise(moves, now_);

  if (active_) {
    if (const std::span<const Use> unnamed = active_->UnnamedUses(); !unnamed.empty()) {
      // Other kernels ran in the planned ones' place, and may have faulted anything in.
      const bool astray = unnamed.front().kernel != kernel;
      needs_reconcile_ |= !astray && launches_astray_ >= kStreakToResume;
      launches_astray_ = astray ? launches_astray_ + 1 : 0;
    }
    if (std::exchange(needs_reconcile_, false)) active_->Reconcile(moves, now_);
    active_->MoveBefore(moves, now_);
    for (const UnitId unit : std::exchange(newcomers_, {})) active_->Welcome(moves, now_, unit);
    for (Need& need : needs) {
      need.next_use = std::min(kNever, now_ + active_->UntilNextUse(need.unit));
    }
    for (Use use : active_->UnnamedUses()) {
      // Another kernel's uses would enter the history as if they had been seen.
      if (use.kernel != kernel) continue;
      use.tick = now_;
      recent_.push_back(use);
    }
  }
  ++now_;
  return moves;
}

Moves Pilot::AfterLaunch(Tick tick, const Readings& readings) {
  Moves moves = Notice(readings);
  if (improviser_.steering()) Improvise(moves, now_);
  if (active_ && !needs_reconcile_) {
    // They are among the last, and bisecting would miss the cache at every step.
    const auto last = std::find_if(recent_.rbegin(), recent_.rend(),
                                   [&](const Use& use) { return use.tick <= tick; });
    const auto first =
        std::find_if(last, recent_.rend(), [&](const Use& use) { return use.tick < tick; });
    active_->MoveAfter(moves, now_ - 1, {first.base(), last.base()});
  }
  ScheduleLesson();
  // The engine may put off what it is told until the next launch.
  if (moves.empty()) leeway_ = Leeway();
  return moves;
}

Tick Pilot::Leeway() const {
  if (setup_.sees_faults || !readings_.pressed || await_learner_) return 0;
  if (!active_) return improviser_.idle() ? kMostLeeway : 0;
  return needs_reconcile_ ? 0 : std::clamp<Tick>(active_->UntilNextMove() - 1, 0, kMostLeeway);
}

bool Pilot::LetBy(double ns) {
  if (leeway_ == 0) return false;
  --leeway_;
  unassigned_ns_ += ns;
  improviser_.Elapse(ns);
  for (const auto& replayer : dormant_) replayer->Follow({});
  if (active_) active_->Follow({});
  ++now_;
  return true;
}

void Pilot::Follow(std::span<const Use> uses, Moves& moves) {
  for (const auto& replayer : dormant_) replayer->Follow(uses);
  if (!active_) {
    const auto resumed = std::ranges::find_if(dormant_, [](const auto& replayer) {
      return replayer->follower().streak() >= kStreakToResume && !replayer->outflanked();
    });
    if (resumed == dormant_.end() || !readings_.pressed || now_ < no_plan_before_) return;
    Verbose("launch %lld: back in a known cycle", static_cast<long long>(now_));
    Activate(std::move(*resumed));
    dormant_.erase(resumed);
    return;
  }
  if (active_->Follow(uses)) {
    needs_reconcile_ = true;
    ++lap_.jumps;
    ++ProcessCounters().resyncs;
  }
  if (active_->follower().lost() && !unproven_warm_start_) {
    Verbose("launch %lld: the program left its cycle", static_cast<long long>(now_));
    StandDown(moves);
  } else if (active_->laps() > lap_.number) {
    FinishLap(moves);
  }
  if (!active_ || unproven_warm_start_ || !MayImprovise()) return;
  const Plan& plan = active_->plan();
  if (spoiled_) {
    Verbose("launch %lld: what the plan packs has changed", static_cast<long long>(now_));
    StandDown(moves);
    std::erase_if(dormant_, [](const auto& replayer) { return replayer->plan().packs(); });
    return;
  }
  if (active_->outflanked()) {
    Verbose("launch %lld: the program uses what the plan lacks", static_cast<long long>(now_));
    StandDown(moves);
    return;
  }
  const bool jumped = lap_.jumps > 0;
  if (!jumped &&
      readings_.missed - lap_.missed_before <= plan.slack + (plan.restored_per_cycle / 2))
    return;
  Verbose("launch %lld: %s", static_cast<long long>(now_),
          jumped ? "the program jumped within its cycle" : "too much was missed");
  const bool worth_resuming = jumped && laps_in_plans_ > 1;
  StandDown(moves);
  if (!worth_resuming) dormant_.pop_back();
}

bool Pilot::MayBeLoading(Tick tick) const { return unproven_warm_start_ && tick < loaded_by_; }

void Pilot::FinishLap(Moves& moves) {
  if (lap_.jumps == 0) {
    ++ProcessCounters().cycles_replayed;
    ProcessCounters().replay = true;
    setup_.on_lap();
  }
  const Plan& plan = active_->plan();
  const Bytes missed = readings_.missed - lap_.missed_before;
  const Bytes capacity = readings_.capacity;
  const Bytes moved_by = std::max(capacity, plan.capacity) - std::min(capacity, plan.capacity);
  // A pass over the same units, such as loading them, keeps their order but not their timing.
  const Tick drift = now_ - active_->follower().position() - lap_.drift_before;
  const bool in_step = lap_.jumps == 0 && std::abs(drift) <= 1 + (plan.cycle.length / 8);
  if (!in_step && MayBeLoading(lap_.began)) {
    Verbose("launch %lld: a lap that is taken for loading", static_cast<long long>(now_));
    // Its faults have moved units unseen, so the engine must forget where they were.
    moves.stand_down |= setup_.sees_faults;
    needs_reconcile_ = true;
    StartLap();
    return;
  }
  // Chance misses differ from lap to lap; a flaw in the plan costs the same every time.
  const Bytes missed_before = std::exchange(missed_last_lap_, missed);
  const bool missed_again =
      std::min(missed, missed_before) >
      plan.restored_per_cycle / (missed == missed_before ? kFlawTolerance : kMissTolerance);
  const bool smooth = in_step && !missed_again && missed <= plan.restored_per_cycle / kChanceMisses;
  const bool resized = moved_by > std::max(plan.slack / 2, plan.capacity / 256);
  if (smooth) {
    unproven_warm_start_ = false;
    outgrown_ = false;
  } else {
    Verbose("launch %lld: a lap with %d jumps, %s missed and a drift of %lld launches",
            static_cast<long long>(now_), lap_.jumps, FormatBytes(missed).c_str(),
            static_cast<long long>(drift));
  }
  // A miss displaces something that the plan counts on.
  if (missed > 0) needs_reconcile_ = true;

  ++laps_since_plan_;
  ++laps_in_plans_;
  if ((!smooth || resized) && laps_since_plan_ >= patience_) {
    goal_ = Learner::Goal::kPlan;
    // A loop that no plan fits exactly is not worth a new plan on every lap.
    patience_ = std::min(patience_ * 2, kLongestPatience);
    laps_since_plan_ = 0;
  } else if (smooth && laps_since_plan_ > 4 * patience_) {
    patience_ = 1;
  }
  if (active_->laps() - first_lap_ == plan.laps_until_review) goal_ = Learner::Goal::kPlan;
  if (goal_ == Learner::Goal::kRemember && setup_.sees_faults &&
      (std::has_single_bit(static_cast<std::uint64_t>(laps_since_plan_)) ||
       laps_since_plan_ % kLongestPatience == 0)) {
    goal_ = Learner::Goal::kReview;
  }
  if (goal_ == Learner::Goal::kRemember && plan.depends_on_packing) goal_ = Learner::Goal::kReview;
  StartLap();
}

void Pilot::StartLap() {
  lap_ = {active_->laps(), now_, readings_.missed, now_ - active_->follower().position()};
}

bool Pilot::Searching() const {
  return !active_ || outgrown_ ||
         (unproven_warm_start_ && !MayBeLoading(now_) && active_->follower().lost());
}

// Searches grow rarer as the history grows, so that their cost per launch stays small.
Tick Pilot::SearchInterval() const {
  return std::clamp(std::max((now_ - changed_at_) / 8, now_ / 64), kLeastSearchInterval,
                    kLongestSearchInterval);
}

void Pilot::ScheduleLesson() {
  if (stopped_) {
    if (recent_.size() >= kUsesPerLesson) recent_.clear();
    return;
  }
  if (lesson_at_ >= 0) {
    if (now_ >= await_at_) {
      await_at_ = kNever;
      await_learner_ = setup_.sees_faults || !MayImprovise();
    }
    return;
  }
  if (Searching() && now_ - searched_at_ >= SearchInterval()) {
    searched_at_ = now_;
    if (readings_.plannable && now_ >= no_plan_before_) goal_ = Learner::Goal::kPlan;
  }
  wants_survey_ = goal_ != Learner::Goal::kRemember;
  if (!wants_survey_ && recent_.size() >= kUsesPerLesson) Study({});
}

void Pilot::Study(Survey survey) {
  wants_survey_ = false;
  // Without faults, a review only asks whether more or less can be packed than the plan knew.
  if (goal_ == Learner::Goal::kReview && !setup_.sees_faults) {
    const int change = active_ ? ChangeInSaving(active_->plan(), survey.packables) : 0;
    spoiled_ = change < 0 && active_->plan().packs();
    goal_ = change != 0 ? Learner::Goal::kPlan : Learner::Goal::kRemember;
    if (goal_ == Learner::Goal::kRemember) return;
  }
  if (goal_ != Learner::Goal::kRemember) {
    improviser_.Learn(survey.far_times);
    survey.streamed_units = improviser_.Streamed();
    survey.improvised = MayImprovise();
  }
  stopped_ = !learner_.Submit(
      {std::exchange(recent_, {}), now_, std::exchange(goal_, {}), std::move(survey)});
  if (stopped_) return;
  lesson_at_ = now_;
  await_at_ = now_ + ((Searching() ? SearchInterval() : active_->plan().cycle.length) / 2);
}

void Pilot::TakeOutcome() {
  std::optional<Learner::Outcome> outcome = learner_.TakeOutcome();
  if (!outcome) return;
  const Tick since = std::exchange(lesson_at_, -1);
  outgrown_ |= outcome->searched;
  if (!outcome->replayer || !readings_.pressed) return;
  outcome->replayer->CatchUp(recent_, since, now_);
  if (!outcome->replayer->follower().lost() && !(MayImprovise() && outcome->replayer->outflanked()))
    Adopt(std::move(*outcome));
}

void Pilot::Adopt(Learner::Outcome outcome) {
  const Plan& plan = outcome.replayer->plan();
  Counters& counters = ProcessCounters();
  ++counters.plans;
  counters.cycle_launches = plan.cycle.length;
  counters.planned_bytes_per_cycle = plan.bytes_per_cycle;
  counters.furthest_next_use_bytes = outcome.floor_bytes;
  counters.streamed_bytes = plan.BytesPlaced(Placement::kStreamed);
  Verbose(
      "launch %lld: a cycle of %lld launches; %s resident, %s far, %s fetched a cycle, %s slack",
      static_cast<long long>(now_), static_cast<long long>(plan.cycle.length),
      FormatBytes(plan.BytesPlaced(Placement::kResident)).c_str(),
      FormatBytes(plan.BytesPlaced(Placement::kFar)).c_str(),
      FormatBytes(plan.bytes_per_cycle).c_str(), FormatBytes(plan.slack).c_str());
  if (plan.packs()) {
    Verbose("it packs %s on the card, in %s, and %s on the host",
            FormatBytes(plan.BytesIn(Form::kPackedOnCard)).c_str(),
            FormatBytes(plan.packed_on_card).c_str(),
            FormatBytes(plan.BytesIn(Form::kPackedOnHost)).c_str());
  }
  Activate(std::move(outcome.replayer));
}

void Pilot::Activate(std::unique_ptr<Replayer> replayer) {
  active_ = std::move(replayer);
  leeway_ = 0;
  improviser_.Yield(&active_->plan());
  needs_reconcile_ = true;
  unproven_warm_start_ = false;
  outgrown_ = spoiled_ = false;
  laps_since_plan_ = 0;
  first_lap_ = active_->laps();
  StartLap();
}

void Pilot::StandDown(Moves& moves) {
  moves.stand_down = true;
  leeway_ = 0;
  if (MayImprovise()) {
    laps_to_wait_ =
        laps_in_plans_ >= kLapsWorthAPlan ? 1 : std::min(2 * laps_to_wait_, kLongestPatience);
    no_plan_before_ = now_ + ((laps_to_wait_ + 1) * active_->plan().cycle.length);
  }
  laps_in_plans_ = 0;
  if (dormant_.size() == kDormantPlans) dormant_.erase(dormant_.begin());
  dormant_.push_back(std::move(active_));
  unproven_warm_start_ = false;
  changed_at_ = now_;
}

}  // namespace forefetch
