#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/options.h"
#include "tools/doctor/checks.h"

namespace forefetch {
namespace {

struct Obstacle {
  const char* variable;
  const char* containing;  // Empty for any value.
  const char* effect;
};

constexpr const char* kHiddenTensors =
    "expandable segments hide where tensors begin and end, so they cannot stream; forefetch "
    "turns them off";

constexpr auto kObstacles = std::to_array<Obstacle>({
    {"PYTORCH_ALLOC_CONF", "expandable_segments:True", kHiddenTensors},
    {"PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", kHiddenTensors},
    {"PYTORCH_NO_CUDA_MEMORY_CACHING", "1", "every tensor is a new allocation, so no plan lasts"},
    {"CUDA_LAUNCH_BLOCKING", "1", "launches wait for the GPU, so transfers cannot run ahead"},
    {"CUDA_DEVICE_MAX_CONNECTIONS", "1", "streams share one queue, so transfers overlap less"},
    {"CUDA_INJECTION64_PATH", "", "another tool may hold CUPTI, and faults then go unrecorded"},
    {"TEARDOWN_CUPTI", "1", "torch.profiler will shut CUPTI down for the whole process"},
    {"TF_FORCE_UNIFIED_MEMORY", "1", "XLA takes managed memory itself, which is not redirected"},
    {"XLA_PYTHON_CLIENT_ALLOCATOR", "platform", "JAX maps memory itself; its default can stream"},
    {"LD_PRELOAD", "", "if that library intercepts CUDA too, forefetch's calls will bypass it"},
});

bool Applies(const Obstacle& obstacle, const std::string& value) {
  const std::string squeezed = absl::StrReplaceAll(value, {{" ", ""}});
  const std::string_view wanted = obstacle.containing;
  if (wanted.empty()) return !squeezed.empty() && !absl::StrContains(value, "libforefetch");
  return wanted == "1" ? squeezed == wanted : absl::StrContains(squeezed, wanted);
}

}  // namespace

std::vector<std::string> FindObstacles(const Environment& environment) {
  std::vector<std::string> found;
  Options options;
  for (const auto& [variable, value] : environment) {
    const absl::Status status = ApplyVariable(variable, value, options);
    if (!status.ok()) found.emplace_back(status.message());
    if (variable == "CUDA_VISIBLE_DEVICES" && (value.empty() || value.starts_with('-'))) {
      found.push_back(absl::StrCat(variable, "=", value, ": no GPU is visible"));
    }
    for (const Obstacle& obstacle : kObstacles) {
      if (variable != obstacle.variable || !Applies(obstacle, value)) continue;
      found.push_back(absl::StrCat(variable, "=", value, ": ", obstacle.effect));
    }
  }
  return found;
}

}  // namespace forefetch
