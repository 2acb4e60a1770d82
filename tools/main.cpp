// Turns the subcommands' descriptions into a command line, and runs the one that was chosen.
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cstdio>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/parse.h"
#include "tools/common/command.h"

namespace forefetch {
namespace {

constexpr int kUsageError = 2;
constexpr std::size_t kHelpWidth = 100;
constexpr std::size_t kHelpIndent = 28;

std::string Wrap(std::string_view text) {
  std::string wrapped;
  std::size_t column = kHelpIndent;
  for (const std::string_view word : absl::StrSplit(text, ' ')) {
    if (!wrapped.empty()) {
      const bool full = ++column + word.size() > kHelpWidth;
      wrapped += full ? '\n' : ' ';
      if (full) column = kHelpIndent;
    }
    wrapped += word;
    column += word.size();
  }
  return wrapped;
}

void AddArgument(CLI::App& app, const Argument& argument) {
  const std::string help = Wrap(argument.help);
  if (bool* const* flag = std::get_if<bool*>(&argument.target)) {
    app.add_flag(argument.names, **flag, help);
    return;
  }
  const auto store = [&argument](const CLI::results_t& values) {
    if (const auto* list = std::get_if<std::vector<std::string>*>(&argument.target)) {
      **list = values;
    } else if (const auto* text = std::get_if<std::string*>(&argument.target)) {
      **text = values.back();
    } else {
      for (const std::string& value : values) {
        const absl::Status status = std::get<Argument::Parser>(argument.target)(value);
        if (!status.ok()) throw CLI::ValidationError(argument.names, std::string(status.message()));
      }
    }
    return true;
  };
  CLI::Option* option = app.add_option(argument.names, store, help);
  option->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)->required(argument.required);
  if (!option->get_positional()) {
    option->option_text(argument.value + (argument.required ? " (required)" : ""));
  } else if (std::holds_alternative<std::vector<std::string>*>(argument.target)) {
    option->expected(1, -1)->allow_extra_args()->option_text("...");
  } else {
    option->option_text(" ");
  }
}

// Moves the program and its arguments out of `words`, so that the parser never interprets them.
// They start after "--", or at the first word that is neither an option nor an option's value.
std::vector<std::string> TakeProgram(const CLI::App& app, std::vector<std::string>& words) {
  auto word = words.begin() + 1;
  for (; word != words.end() && word->starts_with('-') && *word != "--"; ++word) {
    const CLI::Option* option = app.get_option_no_throw(*word);
    const bool takes_value = option != nullptr && option->get_items_expected_min() > 0;
    if (takes_value && word + 1 != words.end() && word[1] != "--") ++word;
  }
  const bool separator = word != words.end() && *word == "--";
  std::vector<std::string> program(word + (separator ? 1 : 0), words.end());
  words.erase(word, words.end());
  return program;
}

// Names a word that `app` does not know, and what was probably meant.
std::string DescribeUnknown(const CLI::App& app, const std::string& word) {
  std::vector<std::string> known;
  for (const CLI::Option* option : app.get_options()) known.push_back(option->get_name());
  for (const CLI::App* command : app.get_subcommands({})) known.push_back(command->get_name());
  const std::string closest(Closest(word.substr(0, word.find('=')), known));
  const std::string complaint = "'" + word + "' was not expected";
  if (!closest.empty()) return complaint + "; did you mean " + closest + "?";
  const bool may_be_program = app.get_parent() == nullptr && !word.starts_with('-');
  return may_be_program ? complaint + "; a program goes after `forefetch run --`" : complaint;
}

int Main(std::vector<std::string> words) {
  CLI::App app("Runs CUDA programs whose memory exceeds the GPU's.", "forefetch");
  app.set_version_flag("--version",
                       std::string("forefetch " FOREFETCH_VERSION " (managed memory: ") +
                           (FOREFETCH_MANAGED != 0 ? "on)" : "off)"));
  app.get_formatter()->column_width(kHelpIndent);
  app.require_subcommand(0, 1)->allow_extras();
  app.footer("Start with `forefetch demo`, then `forefetch run -- python model.py`.");

  Command* chosen = nullptr;
  Usage usage;
  CLI::App* scope = &app;
  const std::vector<std::unique_ptr<Command>> commands = AllCommands();
  for (const std::unique_ptr<Command>& command : commands) {
    Usage described = command->Describe();
    CLI::App* subcommand = app.add_subcommand(described.name, described.summary);
    if (words.empty() || words.front() != described.name) continue;
    chosen = command.get();
    usage = std::move(described);
    scope = subcommand->footer(usage.footer);
  }
  for (const Argument& argument : usage.arguments) AddArgument(*scope, argument);
  if (usage.program != nullptr) {
    scope->add_option("PROGRAM", "The program to run, and its arguments.")->option_text("...");
    *usage.program = TakeProgram(*scope, words);
  }

  const std::string name = chosen == nullptr ? "forefetch" : "forefetch " + usage.name;
  try {
    std::ranges::reverse(words);
    app.parse(words);
    if (const std::vector<std::string> extras = app.remaining(true); !extras.empty()) {
      if (extras != std::vector<std::string>{"--"}) {
        throw CLI::ValidationError(DescribeUnknown(*scope, extras.front()));
      }
    }
    if (usage.program != nullptr && usage.program->empty()) throw CLI::RequiredError("PROGRAM");
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    const std::string what =
        absl::StrReplaceAll(error.what(), {{"1 required  missing", "needs a value"}});
    std::fprintf(stderr, "%s: %s\nSee `%s --help`.\n", name.c_str(), what.c_str(), name.c_str());
    return kUsageError;
  }
  if (chosen == nullptr) {
    std::fputs(app.help().c_str(), stderr);
    return kUsageError;
  }

  const absl::StatusOr<int> status = chosen->Run();
  if (status.ok()) return *status;
  std::fprintf(stderr, "%s: %s\n", name.c_str(), std::string(status.status().message()).c_str());
  return 1;
}

}  // namespace
}  // namespace forefetch

int main(int argc, char** argv) {
  try {
    return forefetch::Main({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "forefetch: %s\n", error.what());
    return 1;
  }
}
