#include "tools/commands/launcher.h"
#include "tools/common/command.h"

namespace forefetch {
namespace {

class RunCommand final : public Command {
 public:
  Usage Describe() override {
    return {.name = "run",
            .summary = "Run a CUDA program, letting it use more memory than the GPU has",
            .footer =
                "Each setting is also a variable: --gpu-budget is FOREFETCH_GPU_BUDGET.\n"
                "Example: forefetch run --gpu-budget 20GiB -- python generate.py",
            .arguments = launcher_.Arguments(),
            .program = &program_};
  }

  absl::StatusOr<int> Run() override {
    const absl::StatusOr<Process> process = launcher_.Prepare(program_);
    if (!process.ok()) return process.status();
    return Exec(*process);
  }

 private:
  Launcher launcher_;
  std::vector<std::string> program_;
};

}  // namespace

std::unique_ptr<Command> MakeRunCommand() { return std::make_unique<RunCommand>(); }

}  // namespace forefetch
