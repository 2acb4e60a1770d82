// Runs one model four ways and prints a table.
#include <algorithm>
#include <array>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/driver.h"
#include "base/platform.h"
#include "tools/commands/launcher.h"
#include "tools/common/command.h"

namespace forefetch {
namespace {

constexpr int kSteps = 12;
constexpr Bytes kSimulatedCard = MiB(512);
constexpr Bytes kLargestBudget = GiB(2);

// Where the model runs. It is half as large again as `budget`.
struct Stage {
  DeviceFacts device;
  Bytes budget;
  Environment environment;

  Bytes model_size() const { return budget / 2 * 3; }
};

struct Outcome {
  std::string checksum;
  double step_ms;
};

constexpr std::array kKeptSettings = {"FOREFETCH_ENGINE", "FOREFETCH_HOST_BUDGET"};

// The user's environment, less the settings that would change what the table compares.
Environment DemoEnvironment() {
  Environment environment = CurrentEnvironment();
  std::erase_if(environment, [](const auto& variable) {
    const std::string& name = variable.first;
    return name.starts_with("FOREFETCH_") && std::ranges::count(kKeptSettings, name) == 0;
  });
  return environment;
}

absl::StatusOr<Stage> SimulatedStage() {
  absl::StatusOr<std::string> driver = InstalledFile("lib/forefetch/sim/libcuda.so.1");
  if (!driver.ok()) driver = InstalledFile("sim/libcuda.so.1");
  if (!driver.ok()) return driver.status();
  Stage stage = {
      .device = {.name = "simgpu", .concurrent_managed_access = true, .virtual_memory = true},
      .budget = kSimulatedCard,
      .environment = DemoEnvironment()};
  PrependToList(stage.environment, "LD_LIBRARY_PATH", driver->substr(0, driver->rfind('/')));
  stage.environment["SIMGPU_MEMORY"] = absl::StrCat(kSimulatedCard);
  return stage;
}

Bytes FreeMemory(CUdevice device) {
  CUcontext context = nullptr;
  std::size_t free = 0;
  std::size_t total = 0;
  if (Cuda().DevicePrimaryCtxRetain(&context, device) != CUDA_SUCCESS) return 0;
  if (const ScopedContext current(context); current.result() == CUDA_SUCCESS)
    Cuda().MemGetInfo(&free, &total);
  Cuda().DevicePrimaryCtxRelease(device);
  return free;
}

absl::StatusOr<Stage> ChooseStage(bool simulate) {
  int devices = 0;
  if (!simulate && Cuda().Init(0) == CUDA_SUCCESS) Cuda().DeviceGetCount(&devices);
  if (devices == 0) return SimulatedStage();
  const DeviceFacts device = QueryDevice(0);
  if (device.simulated()) return SimulatedStage();
  // Even the run with everything resident then takes under 40% of what is free.
  const Bytes free = FreeMemory(0);
  const Bytes budget = RoundDown(std::min(free / 4, kLargestBudget), MiB(64));
  if (budget < kSimulatedCard) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "only ", FormatBytes(free), " of the GPU is free; `forefetch demo --simulate` needs none"));
  }
  return Stage{.device = device, .budget = budget, .environment = DemoEnvironment()};
}

absl::StatusOr<Outcome> Measure(const absl::StatusOr<Process>& process) {
  if (!process.ok()) return process.status();
  const absl::StatusOr<Output> output = Capture(*process);
  if (!output.ok()) return output.status();
  const nlohmann::json report = nlohmann::json::parse(output->out, nullptr, false);
  if (output->succeeded && report.is_object()) {
    return Outcome{.checksum = report.value("checksum", ""),
                   .step_ms = report.value("ms_per_step", 0.0)};
  }
  const std::string message = "the model failed:\n" + output->err;
  return absl::StrContains(output->err, "out of memory") ? absl::ResourceExhaustedError(message)
                                                         : absl::InternalError(message);
}

void PrintRow(std::string_view run, std::string_view result) {
  absl::PrintF("  %-30s %s\n", run, result);
  std::fflush(stdout);
}

void PrintRow(std::string_view run, const Outcome& outcome, const Outcome& reference) {
  PrintRow(run, absl::StrFormat("%9.1f  %7.2fx  %s", outcome.step_ms,
                                outcome.step_ms / reference.step_ms, outcome.checksum));
}

class DemoCommand final : public Command {
 public:
  Usage Describe() override {
    return {
        .name = "demo",
        .summary = "Run a model that is too large for its GPU, with and without forefetch",
        .footer = "On a real GPU it uses a small budget and stays well inside the free memory.",
        .arguments = {
            {"--simulate", "", "Use the simulated GPU even if there is a real one.", &simulate_},
            {"--engine", "auto|managed|pinned", "As for `forefetch run`.", &engine_}}};
  }

  absl::StatusOr<int> Run() override {
    const absl::StatusOr<std::string> model = InstalledFile("bin/forefetch-demo-model");
    if (!model.ok()) return model.status();
    absl::StatusOr<Stage> stage = ChooseStage(simulate_);
    if (!stage.ok()) return stage.status();

    Options options;
    std::string& engine = stage->environment["FOREFETCH_ENGINE"];
    if (!engine_.empty()) engine = engine_;
    for (const char* name : kKeptSettings) {
      absl::Status status = ApplyVariable(name, stage->environment[name], options);
      if (!status.ok()) return status;
    }
    const EngineChoice choice = ChooseEngine(options, stage->device);
    if (choice.engine == EngineKind::kNone) return absl::FailedPreconditionError(choice.reason);
    // Available memory changes, and with it what `auto` would take in each run.
    engine = EngineName(choice.engine);

    const bool simulated = stage->device.simulated();
    absl::PrintF("A %s model, with %s of %s.\nEngine: %s (%s).\n\n",
                 FormatBytes(stage->model_size()), FormatBytes(stage->budget),
                 simulated ? "memory on simgpu, a simulated GPU" : "the " + stage->device.name,
                 EngineName(choice.engine), choice.reason);
    const Process alone = {.command = {*model, "--size", absl::StrCat(stage->model_size()),
                                       "--steps", absl::StrCat(kSteps)},
                           .environment = stage->environment};
    if (absl::Status status = Compare(*stage, alone, choice.engine); !status.ok()) return status;
    absl::PrintF("\nThe results are identical.%s\nNext: forefetch run -- python your_model.py\n",
                 simulated ? " The times are simulated; the library is the real one." : "");
    return 0;
  }

 private:
  static absl::Status Compare(const Stage& stage, const Process& alone, EngineKind engine) {
    const bool simulated = stage.device.simulated();
    Process roomy = alone;
    if (simulated) roomy.environment["SIMGPU_MEMORY"] = absl::StrCat(2 * stage.model_size());
    const absl::StatusOr<Outcome> reference = Measure(roomy);
    if (!reference.ok()) return reference.status();
    PrintRow("", "ms a step  slowdown  checksum");
    PrintRow("with enough GPU memory", *reference, *reference);

    // A real card is never filled just to show the error.
    if (simulated && !absl::IsResourceExhausted(Measure(alone).status())) {
      return absl::InternalError("the model did not run out of memory by itself");
    }
    PrintRow("without forefetch", simulated ? "out of memory" : "exceeds the budget (not run)");

    Launcher launcher;
    absl::Status status =
        simulated ? absl::OkStatus() : launcher.Set("gpu-budget", absl::StrCat(stage.budget));
    for (const bool replay : {false, true}) {
      status.Update(launcher.Set("no-replay", replay ? "off" : "on"));
      if (!status.ok()) return status;
      const absl::StatusOr<Outcome> outcome =
          Measure(launcher.Prepare(alone.command, alone.environment));
      if (!outcome.ok()) return outcome.status();
      const char* baseline =
          engine == EngineKind::kManaged ? "forefetch, demand paging" : "forefetch, no replay";
      PrintRow(replay ? "forefetch, with replay" : baseline, *outcome, *reference);
      if (outcome->checksum != reference->checksum)
        return absl::DataLossError("the results differ");
    }
    return absl::OkStatus();
  }

  bool simulate_ = false;
  std::string engine_;
};

}  // namespace

std::unique_ptr<Command> MakeDemoCommand() { return std::make_unique<DemoCommand>(); }

}  // namespace forefetch
