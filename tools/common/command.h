// What a subcommand tells main.cpp about itself. To add one, write it in a file of its own and list
// it in commands.cpp. Only main.cpp includes the parser, which is slow to compile.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"

namespace forefetch {

struct Argument {
  // Checks and stores one value. Its error is shown after the argument's name.
  using Parser = std::function<absl::Status(const std::string& text)>;

  std::string names;  // "-o,--output" for an option, "FILE" for a positional argument.
  std::string value;  // What help calls an option's value. Ignored for a switch.
  std::string help;
  // A bool makes a switch, and a vector takes any number of values.
  std::variant<bool*, std::string*, std::vector<std::string>*, Parser> target;
  bool required = false;
};

struct Usage {
  std::string name;
  std::string summary;
  std::string footer;  // Ends the help: an example, or the next step.
  std::vector<Argument> arguments;
  // If set, receives the required PROGRAM and its arguments, untouched.
  std::vector<std::string>* program = nullptr;
};

class Command {
 public:
  virtual ~Command() = default;

  // The targets point into this object, and are filled before Run().
  virtual Usage Describe() = 0;
  // Returns the exit status. An error is printed on stderr and gives status 1.
  virtual absl::StatusOr<int> Run() = 0;
};

// In the order that help lists them.
std::vector<std::unique_ptr<Command>> AllCommands();

}  // namespace forefetch
