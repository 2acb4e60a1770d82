#include "tools/common/command.h"

// X(Name) stands for the MakeNameCommand() that the subcommand's file defines.
// clang-format off
#define FOREFETCH_COMMANDS(X) \
  X(Run)                      \
  X(Record)                   \
  X(Report)                   \
  X(Export)                   \
  X(Plan)                     \
  X(Simulate)                 \
  X(Watch)                    \
  X(Demo)                     \
  X(Doctor)                   \
  /* end */
// clang-format on

namespace forefetch {

#define FOREFETCH_DECLARE(name) std::unique_ptr<Command> Make##name##Command();
FOREFETCH_COMMANDS(FOREFETCH_DECLARE)

std::vector<std::unique_ptr<Command>> AllCommands() {
  std::vector<std::unique_ptr<Command>> commands;
#define FOREFETCH_ADD(name) commands.push_back(Make##name##Command());
  FOREFETCH_COMMANDS(FOREFETCH_ADD)
  return commands;
}

}  // namespace forefetch
