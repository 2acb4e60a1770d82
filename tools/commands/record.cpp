#include "base/log.h"
#include "tools/commands/launcher.h"
#include "tools/common/command.h"
#include "tracer/format/profile_path.h"

namespace forefetch {
namespace {

class RecordCommand final : public Command {
 public:
  Usage Describe() override {
    std::vector<Argument> arguments = launcher_.Arguments(/*except=*/"record");
    arguments.insert(arguments.begin(),
                     {"-o,--output", "FILE",
                      "The profile to write; forefetch.profile by default. %p and %r stand for the "
                      "pid and the rank. Further CUDA processes add their pid to the name, and an "
                      "earlier run's profile is kept as FILE.old.",
                      &output_});
    return {.name = "record",
            .summary = "Run a CUDA program as `run` does, and write a profile of it",
            .footer = "Example: forefetch record -o train.profile -- python train.py",
            .arguments = std::move(arguments),
            .program = &program_};
  }

  absl::StatusOr<int> Run() override {
    // A name that differs between processes can only be checked by them.
    if (output_.find('%') == std::string::npos) {
      if (absl::Status status = tracer::CheckProfilePath(output_); !status.ok()) return status;
    }
    if (absl::Status status = launcher_.Set("record", output_); !status.ok()) return status;
    const absl::StatusOr<Process> process = launcher_.Prepare(program_);
    if (!process.ok()) return process.status();
    Inform("recording to %s once the program starts CUDA", output_.c_str());
    return Exec(*process);
  }

 private:
  Launcher launcher_;
  std::string output_ = "forefetch.profile";
  std::vector<std::string> program_;
};

}  // namespace

std::unique_ptr<Command> MakeRecordCommand() { return std::make_unique<RecordCommand>(); }

}  // namespace forefetch
