// The functions of include/forefetch.h.

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <exception>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "base/counters.h"
#include "base/driver.h"
#include "base/log.h"
#include "forefetch.h"
#include "shim/runtime/runtime.h"
#include "tracer/cupti/gpu_tracer.h"
#include "tracer/events/label_map.h"
#include "tracer/record/recorder.h"

namespace forefetch {
namespace {

static_assert(FOREFETCH_FAULTS_KEPT == tracer::kFaultsKept);

// An array, not a string: it must stay valid in the program's own thread-exit handlers.
thread_local std::array<char, 1024> last_error{};
thread_local std::size_t open_ranges = 0;

std::size_t CopyOut(std::string_view text, char* out, std::size_t capacity) {
  if (out != nullptr && capacity > 0) out[text.copy(out, capacity - 1)] = '\0';
  return text.size();
}

// Runs a function that returns a status, and gives the API's 0 or -1.
template <typename Function>
int Guarded(Function function) noexcept {
  try {
    const absl::Status status = function();
    if (status.ok()) return 0;
    CopyOut({status.message().data(), status.message().size()}, last_error.data(),
            last_error.size());
  } catch (const std::exception& error) {
    CopyOut(error.what(), last_error.data(), last_error.size());
  }
  return -1;
}

template <typename Function>
std::size_t GuardedText(char* out, std::size_t capacity, Function text) noexcept {
  std::size_t size = CopyOut("", out, capacity);
  Guarded([&] {
    size = CopyOut(text(), out, capacity);
    return absl::OkStatus();
  });
  return size;
}

absl::Status StartRecording(const char* path) {
  if (path == nullptr) return absl::InvalidArgumentError("the profile's path is null");
  if (!Cuda().loaded) return absl::UnavailableError("cannot record: there is no CUDA driver");
  const CUresult result = runtime::Init([] { return Cuda().Init(0); });
  if (result != CUDA_SUCCESS) {
    return absl::UnavailableError(absl::StrCat("cannot record: cuInit gave ", ErrorName(result)));
  }
  const absl::StatusOr<std::string> taken = tracer::StartRecording(path);
  if (taken.ok()) Verbose("recording to %s", taken->c_str());
  return taken.status();
}

std::uint32_t ThisThread() { return static_cast<std::uint32_t>(gettid()); }

}  // namespace
}  // namespace forefetch

namespace tracer = forefetch::tracer;
using forefetch::Guarded;
using forefetch::GuardedText;

int forefetch_start_recording(const char* path) {
  return Guarded([path] { return forefetch::StartRecording(path); });
}

int forefetch_stop_recording() {
  return Guarded([] { return tracer::StopRecording().status(); });
}

int forefetch_is_recording() { return tracer::Recording() ? 1 : 0; }

size_t forefetch_recording_path(char* out, size_t capacity) {
  return GuardedText(out, capacity, tracer::RecordingPath);
}

int forefetch_range_push(const char* name) {
  return Guarded([name] {
    if (name == nullptr) return absl::InvalidArgumentError("the range's name is null");
    ++forefetch::open_ranges;
    if (tracer::Recording()) {
      tracer::Record(
          tracer::RangeBegin{.time_ns = tracer::Now(),
                             .thread = forefetch::ThisThread(),
                             .name = std::string_view(name).substr(0, tracer::kMaxLabelBytes)});
    }
    return absl::OkStatus();
  });
}

int forefetch_range_pop() {
  return Guarded([] {
    if (forefetch::open_ranges == 0) {
      return absl::FailedPreconditionError("this thread has no open range");
    }
    --forefetch::open_ranges;
    if (tracer::Recording()) {
      tracer::Record(tracer::RangeEnd{.time_ns = tracer::Now(), .thread = forefetch::ThisThread()});
    }
    return absl::OkStatus();
  });
}

int forefetch_label(const void* address, size_t size, const char* text) {
  return Guarded([=] {
    return tracer::SetLabel(reinterpret_cast<std::uintptr_t>(address), size,
                            text == nullptr ? "" : text);
  });
}

int64_t forefetch_faults(forefetch_fault* out, size_t capacity) {
  std::int64_t total = -1;
  Guarded([&] {
    const auto faults = tracer::FaultsSoFar(out == nullptr ? 0 : capacity);
    if (!faults.ok()) return faults.status();
    std::ranges::transform(faults->newest, out, [](const tracer::RecentFault& fault) {
      return forefetch_fault{fault.time_ns, fault.address, fault.processor,
                             static_cast<std::int32_t>(fault.access)};
    });
    total = static_cast<std::int64_t>(faults->total);
    return absl::OkStatus();
  });
  return total;
}

size_t forefetch_stats_json(char* out, size_t capacity) {
  return GuardedText(out, capacity, [] {
    if (forefetch::ProcessCounters().faults_recorded) tracer::RefreshFaultCount();
    return forefetch::StatsJson();
  });
}

int forefetch_is_preloaded() {
  // The hooks work exactly when the program's dlsym is ours.
  void* program = dlopen(nullptr, RTLD_LAZY);
  Dl_info theirs{};
  Dl_info ours{};
  const bool found = dladdr(forefetch::RealDlsym()(program, "dlsym"), &theirs) != 0 &&
                     dladdr(reinterpret_cast<void*>(&forefetch::ThisThread), &ours) != 0;
  dlclose(program);
  return found && theirs.dli_fbase == ours.dli_fbase ? 1 : 0;
}

const char* forefetch_last_error() { return forefetch::last_error.data(); }
