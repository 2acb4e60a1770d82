// Every setting, declared once. The table gives `forefetch run` its flags, the library its
// FOREFETCH_* variables, and docs/settings.md its text.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "base/units.h"

namespace forefetch {

// Each enumeration is in the order of its choices in the table.
enum class EngineSetting { kAuto, kManaged, kPinned };
enum class ReportMemory { kCard, kBudget };
enum class ManagedPolicy { kPlan, kFaultOrder, kAdvice };

struct Options {
  EngineSetting engine = EngineSetting::kAuto;
  std::optional<SizeSetting> gpu_budget;   // A percentage is of the card's memory.
  std::optional<SizeSetting> host_budget;  // See HostBudget() in base/platform.h.
  bool no_replay = false;
  bool no_stream = false;
  bool no_pack = false;
  std::string summary;  // Paths are empty when unset, and not yet expanded: see ExpandPath().
  std::string profile;
  std::string record;
  bool observe = false;
  Bytes min_size = 0;
  std::vector<std::string> exclude;
  std::optional<ReportMemory> report_memory;
  bool far_only = false;
  bool read_mostly = false;
  ManagedPolicy managed_policy = ManagedPolicy::kPlan;
  bool keep_expandable_segments = false;
  bool quiet = false;
  bool verbose = false;
};

struct Option {
  std::string_view name;   // The flag, without its dashes.
  std::string_view value;  // "SIZE", "FILE", or choices with the default first. Empty for a switch.
  // Stores `text` in `options`, or leaves them alone and returns why it cannot.
  absl::Status (*parse)(const Option& self, std::string_view text, Options& options);
  std::string_view help;

  std::string Variable() const;
};

std::span<const Option> OptionTable();

// Stores one environment variable in `options`. Other programs' variables and empty values change
// nothing. A bad value is InvalidArgument, and an unknown FOREFETCH_* name is NotFound.
absl::Status ApplyVariable(std::string_view variable, std::string_view text, Options& options);

// This process's settings, read on first use so that a program may still set them before it starts
// CUDA. Problems are named on stderr. Never destroyed.
const Options& ProcessOptions();

}  // namespace forefetch
