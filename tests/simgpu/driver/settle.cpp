#include "tests/simgpu/driver/settle.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <string_view>

#include "tests/simgpu/driver/state.h"

namespace simgpu {
namespace {

bool IsAwake(int tasks, const char* name) {
  const int file = openat(tasks, (std::string(name) + "/stat").c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  std::array<char, 64> buffer{};  // "PID (NAME) STATE ...", and NAME is at most 15 characters.
  const ssize_t length = read(file, buffer.data(), buffer.size());
  close(file);
  const std::string_view line(buffer.data(), std::max<ssize_t>(length, 0));
  const std::size_t state = line.rfind(") ") + 2;
  return state < line.size() && (line[state] == 'R' || line[state] == 'D');
}

struct Census {
  int threads = 0;
  pid_t awake = 0;  // Any one that is.
};

Census TakeCensus(const std::vector<pid_t>& ignored) {
  Census census;
  DIR* tasks = opendir("/proc/self/task");
  if (tasks == nullptr) return census;
  while (const dirent* task = readdir(tasks)) {
    const auto id = static_cast<pid_t>(std::strtol(task->d_name, nullptr, 10));
    if (id == 0 || std::ranges::find(ignored, id) != ignored.end()) continue;
    ++census.threads;
    if (census.awake == 0 && IsAwake(dirfd(tasks), task->d_name)) census.awake = id;
  }
  closedir(tasks);
  return census;
}

}  // namespace

void LetBackgroundThreadsSettle() {
  using Clock = std::chrono::steady_clock;
  constexpr int kGiveUpAfter = 3;  // Timeouts in a row: some thread never sleeps.
  static int timeouts = 0;
  if (Config().settle_ms == 0 || timeouts >= kGiveUpAfter) return;
  std::vector<pid_t> launchers;
  for (const Thread& thread : Sim().threads) {
    if (thread.launches || thread.ahead) launchers.push_back(thread.id);
  }
  const auto deadline = Clock::now() + std::chrono::milliseconds(Config().settle_ms);
  Sim().mutex.unlock();
  // Two quiet rounds, since one thread may wake another that was already looked at.
  int quiet = 0;
  while (quiet < 2 && Clock::now() < deadline) {
    const Census census = TakeCensus(launchers);
    if (census.awake == 0 && Sim().background_calls == 0) {
      quiet += census.threads == 0 ? 2 : 1;
    } else {
      quiet = 0;
      usleep(50);
    }
  }
  Sim().mutex.lock();
  timeouts = quiet < 2 ? timeouts + 1 : 0;
}

void LetOtherThreadsCatchUp() {
  using Clock = std::chrono::steady_clock;
  constexpr int kQuietRounds = 3;
  State& sim = Sim();
  Thread& thread = ThisThread();
  const auto deadline = Clock::now() + std::chrono::milliseconds(Config().settle_ms);
  thread.ahead = true;
  --sim.background_calls;
  for (int quiet = 0; quiet < kQuietRounds && Clock::now() < deadline &&
                      static_cast<Nanos>(sim.stats.simulated_ns) < thread.clock;) {
    const std::uint32_t calls = sim.calls_begun;
    std::vector<pid_t> waiting;  // Each device has a thread that pins, and none waits for another.
    for (const Thread& other : sim.threads) {
      if (other.ahead) waiting.push_back(other.id);
    }
    sim.mutex.unlock();
    usleep(50);
    const bool asleep =
        sim.calls_in_progress == std::ssize(waiting) && TakeCensus(waiting).awake == 0;
    quiet = asleep && calls == sim.calls_begun ? quiet + 1 : 0;
    sim.mutex.lock();
  }
  ++sim.background_calls;
  thread.ahead = false;
}

}  // namespace simgpu
