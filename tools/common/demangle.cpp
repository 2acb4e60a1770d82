#include "tools/common/demangle.h"

#include <cxxabi.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

namespace forefetch {
namespace {

// Of CPU time, for each name. A real one takes microseconds.
constexpr itimerval kLimit{.it_value = {.tv_usec = 100'000}};
constexpr std::size_t kMaxNameBytes = std::size_t{256} << 10;
// After this many children have died, names stay mangled.
constexpr int kMaxDeaths = 10;

// Calls send() or recv() until all of `size` bytes have passed.
template <typename Call, typename Byte>
bool Pass(Call call, int socket, Byte* bytes, std::size_t size) {
  for (std::size_t done = 0; done < size;) {
    const ssize_t count = call(socket, bytes + done, size - done, MSG_NOSIGNAL);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    done += static_cast<std::size_t>(count);
  }
  return true;
}

bool Send(int socket, std::span<const char> text) {
  const std::size_t size = text.size();
  return Pass(send, socket, reinterpret_cast<const char*>(&size), sizeof size) &&
         Pass(send, socket, text.data(), size);
}

std::optional<std::string> Receive(int socket) {
  std::size_t size = 0;
  if (!Pass(recv, socket, reinterpret_cast<char*>(&size), sizeof size)) return std::nullopt;
  std::string text(size, '\0');
  if (!Pass(recv, socket, text.data(), size)) return std::nullopt;
  return text;
}

// The child's whole life. It ends when the parent's end of the socket closes.
[[noreturn]] void Serve(int socket) noexcept {
  // The timer's signal must kill, however this process inherited it.
  std::signal(SIGVTALRM, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  while (const std::optional<std::string> name = Receive(socket)) {
    setitimer(ITIMER_VIRTUAL, &kLimit, nullptr);
    const std::unique_ptr<char, decltype(&std::free)> whole(
        abi::__cxa_demangle(name->c_str(), nullptr, nullptr, nullptr), &std::free);
    const std::string_view answer = whole == nullptr ? "" : whole.get();
    if (!Send(socket, answer.size() <= kMaxNameBytes ? answer : std::string_view())) break;
  }
  _exit(0);
}

// One child serves every name, and is replaced when a name kills it.
class Demangler {
 public:
  Demangler() = default;
  Demangler(const Demangler&) = delete;
  Demangler& operator=(const Demangler&) = delete;
  ~Demangler() { Stop(); }

  std::string Ask(const std::string& name) {
    if (deaths_ == kMaxDeaths) return "";
    if (child_ < 0) Start();
    if (child_ > 0 && Send(socket_, name)) {
      if (std::optional<std::string> answer = Receive(socket_)) return *std::move(answer);
    }
    ++deaths_;
    Stop();
    return "";
  }

 private:
  void Start() {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) return;
    // Were stdout or stderr closed, the socket could take its number, and with it our output.
    socket_ = fcntl(ends[0], F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(ends[0]);
    if (socket_ >= 0) child_ = fork();
    if (child_ == 0) {
      close(socket_);
      Serve(ends[1]);
    }
    close(ends[1]);
  }

  void Stop() {
    if (socket_ >= 0) {
      shutdown(socket_, SHUT_RDWR);
      close(std::exchange(socket_, -1));
    }
    while (child_ > 0 && waitpid(child_, nullptr, 0) < 0 && errno == EINTR) {
    }
    child_ = -1;
  }

  int socket_ = -1;
  pid_t child_ = -1;
  int deaths_ = 0;
};

}  // namespace

std::string Demangle(const std::string& name) {
  static Demangler demangler;
  return demangler.Ask(name);
}

}  // namespace forefetch
