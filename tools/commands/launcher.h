// Prepares a program to run with the library preloaded. Shared by run, record and demo.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/options.h"
#include "tools/common/command.h"
#include "tools/common/process.h"

namespace forefetch {

class Launcher {
 public:
  // A flag for each setting, filling this object. `except` names one to leave out.
  std::vector<Argument> Arguments(std::string_view except = "");

  // Does what --NAME VALUE would.
  absl::Status Set(std::string_view name, const std::string& value);

  // `command` with the library and the settings added to `environment`. Flags win over variables.
  // Refuses whatever would otherwise go wrong only once the program is under way. With --quiet, it
  // quietens this process too.
  absl::StatusOr<Process> Prepare(std::vector<std::string> command,
                                  Environment environment = CurrentEnvironment()) const;

 private:
  std::map<const Option*, std::string> values_;
  std::map<const Option*, bool> switches_;
};

}  // namespace forefetch
