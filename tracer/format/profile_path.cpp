#include "tracer/format/profile_path.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <optional>
#include <string_view>
#include <variant>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/output_file.h"
#include "tracer/format/process_metadata.h"
#include "tracer/format/profile_format.h"
#include "tracer/format/profile_reader.h"

namespace forefetch::tracer {
namespace {

constexpr int kMaxNames = 1000;
constexpr off_t kLargestIdleProfile = off_t{1} << 20;

// The bytes where the magic would be. Nothing if they cannot be read.
std::optional<std::string> ReadStart(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  // Another process may have just renamed it.
  if (descriptor < 0) return errno == ENOENT ? std::optional<std::string>("") : std::nullopt;
  std::array<char, kProfileMagic.size()> bytes{};
  const ssize_t count = read(descriptor, bytes.data(), bytes.size());
  close(descriptor);
  if (count < 0) return std::nullopt;
  return std::string(bytes.data(), static_cast<std::size_t>(count));
}

// Whether a file is empty, or a profile however short.
bool HoldsNothingElse(const std::string& path) {
  const std::optional<std::string> start = ReadStart(path);
  return start && kProfileMagic.starts_with(*start);
}

absl::Status CannotWrite(const std::string& path, int error) {
  return absl::ErrnoToStatus(error, absl::StrCat("cannot write ", path));
}

bool IsOurs(const std::string& path) {
  const auto reader = ProfileReader::Open(path);
  return reader.ok() && (*reader)->metadata().pid == static_cast<std::uint32_t>(getpid()) &&
         (*reader)->metadata().host == HostName();
}

// Gives a finished profile its own process's pid for a name, if that process did no work.
bool MoveAsideIfIdle(const std::string& path, off_t size) {
  if (size > kLargestIdleProfile) return false;
  const auto reader = ProfileReader::Open(path);
  if (!reader.ok()) return false;
  bool idle = true;
  const absl::StatusOr<ReadSummary> summary =
      (*reader)->Read([&](const Event& event) { idle &= std::holds_alternative<Coverage>(event); });
  if (!summary.ok() || !summary->complete || !idle) return false;
  const std::string aside = AlternativePath(path, 1, static_cast<pid_t>((*reader)->metadata().pid));
  return renameat2(AT_FDCWD, path.c_str(), AT_FDCWD, aside.c_str(), RENAME_NOREPLACE) == 0;
}

// Returns a descriptor, or -1 when the name is another process's.
absl::StatusOr<int> Claim(const std::string& path, std::int64_t run_start_ns) {
  int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  const bool created = descriptor >= 0;
  if (!created && errno == EEXIST) descriptor = open(path.c_str(), O_WRONLY | O_CLOEXEC);
  if (descriptor < 0) {
    const int error = errno;
    if (error == ENOENT && CheckProfilePath(path).ok()) return -1;  // Just renamed by another.
    return CannotWrite(path, error);
  }
  absl::Cleanup release = [descriptor] { close(descriptor); };

  struct stat file{};
  if (fstat(descriptor, &file) == 0 && !S_ISCHR(file.st_mode)) {
    // Where the file system has no locks, only creating a file proves that it is ours.
    if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || !created)) return -1;
    struct stat named{};
    if (stat(path.c_str(), &named) != 0 || named.st_ino != file.st_ino) return -1;
    if (named.st_size > 0) {
      const bool earlier_run =
          (named.st_mtim.tv_sec * 1'000'000'000) + named.st_mtim.tv_nsec <= run_start_ns;
      const bool ours = IsOurs(path);
      if (!ours && MoveAsideIfIdle(path, named.st_size)) return Claim(path, run_start_ns);
      if (!earlier_run && !ours) return -1;
      const std::string old = path + ".old";
      if (!CheckProfilePath(old).ok() || std::rename(path.c_str(), old.c_str()) != 0) return -1;
      if (earlier_run) Inform("kept the earlier %s as %s", path.c_str(), old.c_str());
      return Claim(path, 0);
    }
  }
  std::move(release).Cancel();
  return descriptor;
}

}  // namespace

bool IsProfile(const std::string& path) {
  struct stat file{};
  return stat(path.c_str(), &file) == 0 && S_ISREG(file.st_mode) &&
         ReadStart(path) == kProfileMagic;
}

absl::Status CheckProfilePath(const std::string& path) {
  if (path.empty()) return absl::InvalidArgumentError("the profile's path is empty");
  struct stat file{};
  if (stat(path.c_str(), &file) != 0) {
    if (errno != ENOENT) return CannotWrite(path, errno);
    const std::string folder = path.substr(0, path.rfind('/') + 1) + ".";
    return access(folder.c_str(), W_OK | X_OK) == 0 ? absl::OkStatus() : CannotWrite(path, errno);
  }
  if (S_ISDIR(file.st_mode)) return CannotWrite(path, EISDIR);
  if (access(path.c_str(), W_OK) != 0 && errno != ENOENT) return CannotWrite(path, errno);
  if (S_ISCHR(file.st_mode) || (S_ISREG(file.st_mode) && HoldsNothingElse(path))) {
    return absl::OkStatus();
  }
  return absl::AlreadyExistsError(
      absl::StrCat(path, " exists and is not a forefetch profile; choose another name"));
}

absl::StatusOr<ClaimedFile> ClaimProfilePath(const std::string& path, std::int64_t run_start_ns) {
  if (absl::Status status = CheckProfilePath(path); !status.ok()) return status;
  for (int attempt = 0; attempt < kMaxNames; ++attempt) {
    std::string name = AlternativePath(path, attempt);
    if (attempt > 0 && !CheckProfilePath(name).ok()) continue;
    const absl::StatusOr<int> descriptor = Claim(name, run_start_ns);
    if (!descriptor.ok()) return descriptor.status();
    if (*descriptor >= 0) return ClaimedFile{*descriptor, std::move(name)};
  }
  return absl::AlreadyExistsError(absl::StrCat(path, " is taken, and no other name is free"));
}

}  // namespace forefetch::tracer
