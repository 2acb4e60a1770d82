#include <algorithm>
#include <array>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/parse.h"
#include "tools/common/files.h"
#include "tools/common/names.h"
#include "tools/planning/compact_profile.h"
#include "tools/planning/scenario.h"
#include "tracer/format/process_metadata.h"

namespace forefetch {
namespace {

constexpr std::size_t kRowsShown = 12;
constexpr std::size_t kLongestName = 56;
// In the order of Placement.
constexpr std::array kPlacements = {"resident", "streamed", "far"};
// In the order of Form.
constexpr std::array kForms = {"streamed", "packed on the host", "packed on the card"};

// An allocation, or adjacent pieces of one that share a placement.
struct Row {
  tracer::AllocationId allocation = 0;
  Bytes offset = 0;
  Placement placement{};
  Form form{};
  Bytes size = 0;
  Bytes fetched = 0;
  Tick first_use = kNever;
};

std::vector<Row> RowsOf(const Plan& plan, const RecordedDevice& device) {
  std::multimap<std::pair<tracer::AllocationId, Bytes>, const Plan::Unit*> by_place;
  for (const Plan::Unit& unit : plan.units) {
    const RecordedDevice::Origin origin = device.OriginOf(unit.id);
    by_place.emplace(std::pair(origin.allocation, origin.offset), &unit);
  }
  std::vector<Row> rows;
  absl::flat_hash_map<UnitId, std::size_t> row_of;
  for (const auto& [place, unit] : by_place) {
    const bool adjoins =
        !rows.empty() && rows.back().placement == unit->placement &&
        rows.back().form == unit->form &&
        place == std::pair(rows.back().allocation, rows.back().offset + rows.back().size);
    if (!adjoins) rows.push_back({place.first, place.second, unit->placement, unit->form});
    rows.back().size += unit->size;
    row_of[unit->id] = rows.size() - 1;
  }
  for (const Plan::Absence& absence : plan.absences)
    rows[row_of.at(absence.unit)].fetched += absence.traffic();
  for (const Use& use : plan.cycle.uses) {
    if (!use.touches_memory()) continue;
    Tick& first = rows[row_of.at(use.unit)].first_use;
    first = std::min(first, use.tick);
  }
  std::ranges::stable_sort(rows, std::greater{}, [](const Row& row) {
    return std::tuple(row.placement, row.form, row.size);
  });
  return rows;
}

class PlanCommand final : public Command {
 public:
  Usage Describe() override {
    const auto parse_budget = [this](const std::string& text) {
      const absl::StatusOr<SizeSetting> size = ParseSize(text);
      if (size.ok()) budget_ = *size;
      return size.status();
    };
    std::vector<Argument> arguments = scenario_.Arguments();
    arguments.insert(
        arguments.begin() + 1,
        {{"--gpu-budget", "SIZE", "The device memory to plan for.", parse_budget, true},
         {"-o,--output", "FILE", "Write a compact profile for run --profile.", &output_},
         {"--all", "", "List every allocation.", &all_}});
    return {.name = "plan",
            .summary = "Show what would stay on the card and what would stream",
            .footer = "Example: forefetch plan train.profile --gpu-budget 20G -o train.plan",
            .arguments = std::move(arguments)};
  }

  absl::StatusOr<int> Run() override {
    if (absl::Status status = scenario_.Load({&budget_, 1}); !status.ok()) return status;
    const absl::StatusOr<Bytes> budget = scenario_.Resolve(budget_);
    if (!budget.ok()) return budget.status();
    const Forecast forecast = scenario_.At(*budget);
    const std::vector<Row> rows = RowsOf(forecast.plan, scenario_.device());

    std::string next = "add -o FILE to write a profile for forefetch run --profile";
    if (!output_.empty()) {
      absl::Status status = WriteCompactProfile(scenario_, forecast.plan, *budget, output_);
      if (!status.ok()) return status;
      next = absl::StrCat("forefetch run --profile ", tracer::ShellQuote(output_), " -- PROGRAM");
    }
    absl::Status status =
        WriteOutput("-", absl::StrCat(scenario_.Heading(), Totals(forecast, *budget), Table(rows),
                                      "\nNext: ", next, "\n"));
    if (!status.ok()) return status;
    return 0;
  }

 private:
  static std::string Packed(const Plan& plan) {
    const Bytes on_card = plan.BytesIn(Form::kPackedOnCard);
    const Bytes on_host = plan.BytesIn(Form::kPackedOnHost);
    if (on_card + on_host == 0) return "";
    return absl::StrFormat(
        "           %10s  of it is packed on the card, in %s\n"
        "           %10s  of it is packed on the host\n",
        FormatBytes(on_card), FormatBytes(plan.packed_on_card), FormatBytes(on_host));
  }

  static std::string Totals(const Forecast& forecast, Bytes budget) {
    const Plan& plan = forecast.plan;
    return absl::StrFormat(
        "\nIn %s, a step takes %s; its floor is %s.\n"
        "  resident %10s  stays on the card\n"
        "  streamed %10s  %s is fetched a step\n%s"
        "  far      %10s  read in host memory\n",
        FormatBytes(budget), FormatDuration(Saturated(forecast.step_ns)),
        FormatDuration(Saturated(forecast.floor_ns)),
        FormatBytes(plan.BytesPlaced(Placement::kResident)),
        FormatBytes(plan.BytesPlaced(Placement::kStreamed)), FormatBytes(plan.bytes_per_cycle),
        Packed(plan), FormatBytes(plan.BytesPlaced(Placement::kFar)));
  }

  std::string LaunchName(Tick tick) const {
    const auto& launch = scenario_.LaunchAt(tick);
    const auto name = scenario_.run().kernel_names.find(launch.kernel);
    if (name == scenario_.run().kernel_names.end()) return NameOf(launch.kind);
    return Printable(CleanText(ReadableKernelName(name->second), kLongestName));
  }

  std::string Table(const std::vector<Row>& rows) const {
    std::string out = "\n";
    const bool packs = std::ranges::count(rows, Form::kRaw, &Row::form) < std::ssize(rows);
    const auto line = [&](const auto& allocation, const auto& offset, const auto& size,
                          const char* placement, const auto&... rest) {
      absl::StrAppendFormat(&out, "  %10s %12s %10s  %-*s %10s  %s\n", allocation, offset, size,
                            packs ? 18 : 9, placement, rest...);
    };
    line("allocation", "offset", "size", "placement", "fetched", "first used by");
    const std::size_t shown = all_ ? rows.size() : std::min(rows.size(), kRowsShown);
    for (const Row& row : std::span(rows).first(shown)) {
      line(absl::StrCat(row.allocation), absl::StrCat(row.offset), FormatBytes(row.size),
           row.placement == Placement::kStreamed
               ? kForms.at(static_cast<std::size_t>(row.form))
               : kPlacements.at(static_cast<std::size_t>(row.placement)),
           FormatBytes(row.fetched), LaunchName(row.first_use));
    }
    if (shown < rows.size()) {
      absl::StrAppend(&out, "  and ", FormatCount(rows.size() - shown),
                      " more; --all lists them\n");
    }
    return out;
  }

  Scenario scenario_;
  SizeSetting budget_ = SizeSetting::Absolute(0);
  std::string output_;
  bool all_ = false;
};

}  // namespace

std::unique_ptr<Command> MakePlanCommand() { return std::make_unique<PlanCommand>(); }

}  // namespace forefetch
