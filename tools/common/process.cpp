#include "tools/common/process.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdio>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace forefetch {
namespace {

absl::Status SystemError(std::string_view what) {
  return absl::InternalError(absl::StrCat(what, ": ", std::strerror(errno)));
}

std::vector<char*> NullTerminated(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Returns the wait status.
absl::StatusOr<int> RunRedirected(const Process& process, int out, int err) {
  std::signal(SIGCHLD, SIG_DFL);  // If inherited as ignored, the child's status would be lost.
  std::fflush(nullptr);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) return SystemError("cannot start a process");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);  // It died before that took effect.
    dup2(out, STDOUT_FILENO);
    dup2(err, STDERR_FILENO);
    _exit(Exec(process));
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) return SystemError("cannot wait for a process");
  }
  return status;
}

std::string ReadBack(int file) {
  std::string text(std::max<off_t>(lseek(file, 0, SEEK_END), 0), '\0');
  text.resize(std::max<ssize_t>(pread(file, text.data(), text.size(), 0), 0));
  return text;
}

}  // namespace

Environment CurrentEnvironment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::pair<std::string, std::string> variable =
        absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    environment.insert(variable);
  }
  return environment;
}

void PrependToList(Environment& environment, const std::string& name, const std::string& entry) {
  std::string& list = environment[name];
  list = list.empty() ? entry : absl::StrCat(entry, ":", list);
}

int Exec(const Process& process) {
  std::vector<std::string> command = process.command;
  std::vector<std::string> variables;
  for (const auto& [name, value] : process.environment) {
    variables.push_back(absl::StrCat(name, "=", value));
  }
  execvpe(command.front().c_str(), NullTerminated(command).data(),
          NullTerminated(variables).data());
  const int error = errno;
  std::fprintf(stderr, "forefetch: cannot run '%s': %s%s\n", command.front().c_str(),
               std::strerror(error),
               command.front().ends_with(".py") ? "; put `python` in front of a script" : "");
  return error == ENOENT ? 127 : 126;
}

absl::StatusOr<Output> Capture(const Process& process) {
  const int out = memfd_create("stdout", MFD_CLOEXEC);
  const int err = memfd_create("stderr", MFD_CLOEXEC);
  const absl::Cleanup close_both = [out, err] {
    close(out);
    close(err);
  };
  if (out < 0 || err < 0) return SystemError("cannot keep a program's output");
  const absl::StatusOr<int> status = RunRedirected(process, out, err);
  if (!status.ok()) return status.status();
  return Output{.succeeded = *status == 0, .out = ReadBack(out), .err = ReadBack(err)};
}

absl::StatusOr<std::string> InstalledFile(const std::string& relative) {
  std::string self(PATH_MAX, '\0');
  const ssize_t length = readlink("/proc/self/exe", self.data(), self.size());
  if (length < 0) return SystemError("cannot find this executable through /proc");
  self.resize(length);
  const std::string root = self.substr(0, self.rfind('/', self.rfind('/') - 1));
  std::string path = absl::StrCat(root, "/", relative);
  if (access(path.c_str(), R_OK) != 0)
    return SystemError("the installation is incomplete: " + path);
  return path;
}

}  // namespace forefetch
