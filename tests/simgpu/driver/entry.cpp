#include "tests/simgpu/driver/entry.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "tests/simgpu/driver/capture.h"
#include "tests/simgpu/driver/failures.h"
#include "tests/simgpu/driver/modules.h"

namespace simgpu {
namespace {

CUresult InjectedError(std::string_view name) {
  if (Config().fail_code != 0) return static_cast<CUresult>(Config().fail_code);
  for (const std::string_view allocates : {"MemAlloc", "HostAlloc", "Create", "Load", "Reserve"}) {
    if (name.find(allocates) != std::string_view::npos) return CUDA_ERROR_OUT_OF_MEMORY;
  }
  return CUDA_ERROR_UNKNOWN;
}

void Admit(Entry& entry) {
  if (entry.needs == kAlways) return;
  ++entry.calls;
  if (ShouldFail(entry.name)) throw Error{InjectedError(entry.name)};
  if (entry.needs >= kInit) Require(Sim().process != 0, CUDA_ERROR_NOT_INITIALIZED);
  if (entry.needs >= kContext) Require(CurrentContext().error == 0, CurrentContext().error);
  if (entry.needs == kNoCapture || entry.needs == kSafeContext) RequireUnsafeCallsAllowed();
}

const char* LaunchedKernel(std::string_view name, const void* parameters) {
  const bool extended = name == "cuLaunchKernelEx";
  if (!extended && name != "cuLaunchKernel" && name != "cuLaunchCooperativeKernel") return nullptr;
  const auto function = FindFunction(static_cast<const CUfunction*>(parameters)[extended ? 1 : 0]);
  return function == nullptr ? nullptr : function->code->name.c_str();
}

void Notify(const Tools& tools, const Entry& entry, ApiCall& call) {
  {
    const std::lock_guard lock(Sim().mutex);
    const std::vector<Context*>& stack = ThisThread().contexts;
    call.context = stack.empty() ? nullptr : HandleOf(stack.back());
    call.context_id = stack.empty() ? 0 : stack.back()->id;
    call.kernel_name = LaunchedKernel(entry.name, call.parameters);
  }
  tools.on_call(call);
}

// A real driver refuses a child that was forked after cuInit. The lock may be held for ever there.
bool forked_after_init = false;
[[gnu::constructor]] void WatchForks() {
  pthread_atfork(nullptr, nullptr, [] { forked_after_init = Sim().process != 0; });
}

bool Offered(const Entry& entry) {
  return std::cmp_less_equal(entry.version, Config().driver_version) &&
         (Config().discard != 0 || std::strcmp(entry.name, "cuMemDiscardBatchAsync") != 0);
}

CUresult GetProcAddress(const char* name, void** address, int version, cuuint64_t flags,
                        CUdriverProcAddressQueryResult* status) {
  Require(name != nullptr && address != nullptr &&
          flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
  const bool per_thread = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  const Entry* best = nullptr;
  auto result = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  for (const Entry* entry = Entry::First(); entry != nullptr; entry = entry->next) {
    if (std::strcmp(entry->name, name) != 0 || (entry->per_thread && !per_thread) ||
        !Offered(*entry)) {
      continue;
    }
    result = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    if (entry->version <= version &&
        (best == nullptr ||
         std::tie(entry->version, entry->per_thread) > std::tie(best->version, best->per_thread))) {
      best = entry;
    }
  }
  *address = best == nullptr ? nullptr : best->address;
  if (status != nullptr) *status = best == nullptr ? result : CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}

CUresult GetProcAddressV1(const char* name, void** address, int version, cuuint64_t flags) {
  GetProcAddress(name, address, version, flags, nullptr);
  return *address == nullptr ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

template <auto Function, typename... Arguments>
auto Locked(Arguments... arguments) {
  const std::lock_guard lock(Sim().mutex);
  return Function(arguments...);
}

bool HasContext() { return Sim().contexts.size() != 0; }

bool Identify(CUcontext context, CUstream stream, Activity& ids) {
  const std::lock_guard lock(Sim().mutex);
  try {
    const Context& found = GetContext(context);
    ids.device = found.device->index;
    ids.context_id = found.id;
    ids.stream_id = (stream == nullptr ? found.legacy : GetStream(stream))->id;
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

Entry::Entry(const char* name, const char* symbol, int version, bool per_thread, Needs needs,
             void* address)
    : name(name),
      symbol(symbol),
      version(version),
      per_thread(per_thread),
      needs(needs),
      address(address),
      next(std::exchange(First(), this)) {}

Entry*& Entry::First() {
  static Entry* first = nullptr;
  return first;
}

CUresult Invoke(Entry& entry, const void* parameters, CUresult (*body)(const void*),
                const void* state) {
  thread_local bool background = true;
  if (forked_after_init) return CUDA_ERROR_NOT_INITIALIZED;
  const int counted = background ? 1 : 0;
  Sim().background_calls += counted;
  ++Sim().calls_in_progress;
  ApiCall call{
      .symbol = entry.symbol, .parameters = parameters, .correlation = ++Sim().calls_begun};
  const Tools* tools = entry.needs == kAlways ? nullptr : Sim().tools.load();
  if (tools != nullptr) Notify(*tools, entry, call);
  std::vector<std::pair<CUhostFn, void*>> destructors;
  {
    const std::lock_guard lock(Sim().mutex);
    Thread& thread = ThisThread();
    thread.per_thread_default = entry.per_thread;
    thread.correlation = call.correlation;
    try {
      Admit(entry);
      call.result = body(state);
    } catch (const Error& error) {
      call.result = error.code;
    } catch (const std::bad_alloc&) {
      call.result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    background = !thread.launches;
    destructors.swap(thread.destructors);
  }
  for (const auto& [destroy, data] : destructors) destroy(data);
  call.exiting = true;
  if (tools != nullptr) Notify(*tools, entry, call);
  --Sim().calls_in_progress;
  Sim().background_calls -= counted;
  return call.result;
}

void LoadInjection() {
  static std::atomic<bool> loaded = false;
  const char* path = std::getenv("CUDA_INJECTION64_PATH");
  if (path == nullptr || *path == '\0' || loaded.exchange(true)) return;
  void* library = dlopen(path, RTLD_NOW);
  void* initialise = library == nullptr ? nullptr : dlsym(library, "InitializeInjection");
  if (initialise == nullptr) {
    std::fprintf(stderr, "simgpu: CUDA_INJECTION64_PATH: %s\n", dlerror());
    return;
  }
  reinterpret_cast<int (*)()>(initialise)();
}

SIMGPU_EXPORT(cuGetProcAddress, , 11030, kAlways, GetProcAddressV1, 4)
SIMGPU_EXPORT(cuGetProcAddress, _v2, 12000, kAlways, GetProcAddress, 5)

}  // namespace simgpu

[[gnu::visibility("default")]] const simgpu::Services* simgpuServices() {
  using simgpu::Locked;
  using simgpu::Sim;
  static const simgpu::Services kServices{
      .settings = &simgpu::Config(),
      .attach = [](const simgpu::Tools* tools) { Sim().tools = tools; },
      .now = Locked<simgpu::Now>,
      .initialised = [] { return Sim().process != 0; },
      .has_context = Locked<simgpu::HasContext>,
      .should_fail = Locked<simgpu::ShouldFail, const char*>,
      .identify = simgpu::Identify};
  return &kServices;
}
