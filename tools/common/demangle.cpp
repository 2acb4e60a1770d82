#include "tools/common/demangle.h"

#include <cxxabi.h>
#include <sys/time.h>

#include <array>
#include <csetjmp>
#include <csignal>
#include <cstdlib>
#include <memory>
#include <string_view>

// libstdc++'s demangler, handing over its output in pieces. It allocates nothing, so it can be left
// at any point. Only a static link has it, as the shipped command does.
using DemangleSink = void (*)(const char* piece, std::size_t size, void* state);
extern "C" [[gnu::weak]] int __gcclibcxx_demangle_callback(const char*, DemangleSink, void*);

namespace forefetch {
namespace {

// Of CPU time. A real name takes microseconds.
constexpr itimerval kLimit{.it_value = {.tv_usec = 100'000}};
constexpr itimerval kNoLimit{};
constexpr int kMaxTimeouts = 10;

struct Output {
  std::array<char, std::size_t{256} << 10> bytes;
  std::size_t size;
};

sigjmp_buf timed_out;

void Append(const char* piece, std::size_t size, void* state) {
  Output& out = *static_cast<Output*>(state);
  out.size +=
      std::string_view(piece, size).copy(out.bytes.data() + out.size, out.bytes.size() - out.size);
}

bool DemangleInTime(const char* name, Output& out) {
  static int timeouts = 0;
  if (timeouts == kMaxTimeouts) return false;
  if (sigsetjmp(timed_out, 1) != 0) {
    ++timeouts;
    return false;
  }
  std::signal(SIGVTALRM, [](int /*signal*/) { siglongjmp(timed_out, 1); });
  setitimer(ITIMER_VIRTUAL, &kLimit, nullptr);
  const int error = __gcclibcxx_demangle_callback(name, Append, &out);
  setitimer(ITIMER_VIRTUAL, &kNoLimit, nullptr);
  return error == 0 && out.size < out.bytes.size();
}

}  // namespace

std::string Demangle(const std::string& name) {
  if (__gcclibcxx_demangle_callback == nullptr) {
    const std::unique_ptr<char, decltype(&std::free)> whole(
        abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr), &std::free);
    return whole == nullptr ? "" : whole.get();
  }
  static Output out;
  out.size = 0;
  return DemangleInTime(name.c_str(), out) ? std::string(out.bytes.data(), out.size) : "";
}

}  // namespace forefetch
