#include "shim/runtime/steering.h"

#include <algorithm>

#include "shim/engines/budget.h"
#include "tracer/record/recorder.h"

namespace forefetch {

Steering::Steering(DeviceEngine& engine, const Granularity& granularity, Pilot::Setup setup)
    : engine_(engine), granularity_(granularity), pilot_(WithCensus(std::move(setup))) {}

Pilot::Setup Steering::WithCensus(Pilot::Setup setup) {
  setup.take_census = [this](std::span<const UnitId> ids) {
    std::vector<Span> spans;
    spans.reserve(ids.size());
    for (const UnitId id : ids) spans.push_back(units_.Find(id).value_or(UnitMap::Unit()).span);
    return engine_.Locate(spans);
  };
  return setup;
}

void Steering::Add(const Region& region) {
  if (!granularity_.Plans(region.size())) return;
  const absl::MutexLock lock(&mutex_);
  Directions directions;
  for (const UnitMap::Unit& unit : units_.Add(region, granularity_)) {
    pilot_.OnAllocate(unit.id, unit.span.range.size);
    if (const auto it = placements_.find(unit.id); it != placements_.end())
      directions.placed.push_back({unit.span, it->second, Form::kRaw});
  }
  if (!directions.placed.empty()) engine_.Direct(directions);
}

void Steering::Remove(const Region& region) {
  if (!granularity_.Plans(region.size())) return;
  const absl::MutexLock lock(&mutex_);
  for (const UnitMap::Unit& unit : units_.Remove(region)) pilot_.OnFree(unit.id);
}

void Steering::Abandon(Range segments) {
  const absl::MutexLock lock(&mutex_);
  for (CUdeviceptr address = segments.address; address < segments.end();) {
    const std::optional<UnitMap::Unit> unit = units_.At(address);
    if (!unit) return;
    const Range range = unit->span.range;
    if (range.address >= segments.address &&
        range.end() <= RoundUp(segments.end(), Granularity::kPage))
      pilot_.OnDeath(unit->id);
    address = range.end();
  }
}

void Steering::MakeWay(Bytes size) {
  const absl::MutexLock lock(&mutex_);
  Make(pilot_.MakeWay(size, engine_.Read()));
}

Tick Steering::BeforeLaunch(KernelKey kernel, double ns, std::span<Need> needs) {
  const absl::MutexLock lock(&mutex_);
  const Tick tick = pilot_.now();
  Make(pilot_.BeforeLaunch(kernel, ns, needs, engine_.Read()));
  return tick;
}

void Steering::AfterLaunch(Tick tick) {
  const absl::MutexLock lock(&mutex_);
  Make(pilot_.AfterLaunch(tick, engine_.Read()));
  if (pilot_.wants_survey()) pilot_.Study(TakeSurvey());
}

std::optional<Tick> Steering::LetBy(double ns) {
  const absl::MutexLock lock(&mutex_);
  const Tick tick = pilot_.now();
  return pilot_.LetBy(ns) ? std::optional(tick) : std::nullopt;
}

void Steering::Reconsider() {
  const absl::MutexLock lock(&mutex_);
  Make(pilot_.Notice(engine_.Read()));
}

bool Steering::WarmStart(Cycle cycle, FarTimes far_times, Bytes set_aside) {
  const absl::MutexLock lock(&mutex_);
  Survey survey = TakeSurvey();
  survey.capacity = Minus(survey.capacity, set_aside);
  survey.far_times = std::move(far_times);
  if (!pilot_.WarmStart(std::move(cycle), survey)) return false;
  engine_.AnticipatePressure();
  return true;
}

bool Steering::ForgetWarmStart() {
  const absl::MutexLock lock(&mutex_);
  const Moves moves = pilot_.ForgetWarmStart();
  Make(moves);
  return moves.stand_down;
}

void Steering::Stop() {
  const absl::MutexLock lock(&mutex_);
  pilot_.Stop();
}

void Steering::Make(const Moves& moves) {
  if (moves.empty()) return;
  Directions directions{
      .stand_down = moves.stand_down, .improvised = moves.improvised, .loading = moves.loading};
  if (moves.stand_down || moves.plan != nullptr) placements_.clear();
  if (moves.plan != nullptr) TakeUp(*moves.plan, directions);
  for (const auto& [id, placement] : moves.placed) {
    if (const std::optional<UnitMap::Unit> unit = units_.Find(id))
      directions.placed.push_back({unit->span, placement});
  }
  for (const Move& move : moves.list) {
    if (const std::optional<UnitMap::Unit> unit = units_.Find(move.unit))
      directions.hints.push_back({move.kind, unit->span, move.due});
  }
  engine_.Direct(directions);
}

void Steering::TakeUp(const Plan& plan, Directions& directions) {
  directions.new_plan = true;
  directions.unseen_uses =
      std::ranges::count(plan.cycle.uses, Evidence::kFault, &Use::evidence) > 0;
  for (const Plan::Unit& planned : plan.units) {
    placements_[planned.id] = planned.placement;
    const std::optional<UnitMap::Unit> unit = units_.Find(planned.id);
    if (!unit) continue;
    directions.placed.push_back({unit->span, planned.placement, planned.form});
    if (planned.placement == Placement::kFar && tracer::Recording()) {
      tracer::Record(tracer::FarCost{unit->span.region, static_cast<std::uint64_t>(planned.far_ns),
                                     unit->offset});
    }
  }
}

// A unit packs if all of its segments do.
void Steering::AddPackables(const Findings& findings, Survey& survey) const {
  absl::flat_hash_map<UnitId, Bytes> lacking;
  for (const auto& [range, packable, form] : findings.packables) {
    const std::optional<UnitMap::Unit> unit = units_.At(range.address);
    if (!unit) continue;
    Bytes& rest = lacking.try_emplace(unit->id, unit->span.range.size).first->second;
    rest = Minus(rest, range.size);
    survey.packables[unit->id].Add(packable);
    if (form != Form::kRaw) survey.forms[unit->id] = form;
  }
  for (const auto& [id, rest] : lacking) {
    if (rest > 0) survey.packables.erase(id);
  }
}

Survey Steering::TakeSurvey() {
  Findings findings = engine_.Inspect();
  Survey survey{engine_.Read().capacity, findings.costs, std::move(findings.far_times)};
  for (const CUdeviceptr address : findings.far_segments) {
    if (const std::optional<UnitMap::Unit> unit = units_.At(address))
      survey.far_units.insert(unit->id);
  }
  AddPackables(findings, survey);
  if (!findings.faults) return survey;
  survey.faults = [this, faults = std::move(findings.faults)] {
    std::vector<Use> uses;
    for (const auto& [tick, address] : faults()) {
      if (const std::optional<UnitMap::Unit> unit = units_.At(address))
        uses.push_back({tick, unit->id, unit->span.range.size, {}, Evidence::kFault});
    }
    return uses;
  };
  return survey;
}

}  // namespace forefetch
