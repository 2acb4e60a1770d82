#include "shim/runtime/process.h"

#include <pthread.h>

#include <cstdlib>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "base/counters.h"
#include "base/log.h"
#include "base/pytorch_settings.h"
#include "forefetch.h"
#include "prefetch/model/engine_traits.h"
#include "shim/engines/pinned/pinned_engine.h"
#include "shim/runtime/callback_observer.h"
#include "shim/runtime/guard.h"
#include "shim/runtime/summary.h"
#include "shim/runtime/warm_start.h"
#include "tracer/cupti/gpu_tracer.h"
#include "tracer/format/process_metadata.h"
#include "tracer/live/live_stats.h"
#include "tracer/record/recorder.h"

#if FOREFETCH_MANAGED
#include "shim/engines/managed/managed_engine.h"
#endif

namespace forefetch {
namespace {

void Announce(const AllocationTable::Entry& entry) {
  tracer::Record(tracer::Allocation{tracer::Now(), entry.allocation.id, entry.ordinal,
                                    entry.allocation.address, entry.allocation.size(),
                                    entry.owner == nullptr});
}

// Registered after the driver's own exit handler, so it runs while the driver still works.
void StopAtExit() {
  Process* process = Process::Get();
  // A signal handler may call exit() while this very thread holds one of our locks.
  if (process == nullptr || inside_runtime) return;
  for (Device* device : process->Devices()) {
    const ScopedContext context(device->setup().context);
    device->Stop();
  }
}

}  // namespace

Process::Process()
    : options_(ProcessOptions()),
      hooked_(forefetch_is_preloaded() != 0),
      ledger_(HostBudget(options_)),
      host_copies_(HostCeiling(options_)) {
  const DeviceFacts facts = QueryDevice(0);
  const EngineChoice choice = ChooseEngine(options_, facts);
  engine_ = choice.engine;
  SetEngine(EngineName(engine_), choice.reason);
  Verbose("%s engine: %s", EngineName(engine_), choice.reason.c_str());
  ProcessCounters().host_budget = ledger_.left();
  ProcessCounters().gpu_budget = options_.gpu_budget ? GpuBudget(facts.total_memory) : 0;
  if (engine_ != EngineKind::kNone && !options_.profile.empty() && !options_.no_replay) {
    profile_ = LoadProfile(options_.profile, engine_);
  }
}

Process& Process::Start() {
  static constinit std::atomic<bool> starting = false;
  if (Process* process = Get()) return *process;
  // Not a mutex: a child forked meanwhile must be able to reset it.
  while (starting.exchange(true)) std::this_thread::yield();
  const absl::Cleanup done = [] { starting = false; };
  if (Process* process = Get()) return *process;

  static const int registered = pthread_atfork(nullptr, nullptr, [] {
    instance_ = nullptr;
    starting = false;
    Gate().Reset();
  });
  static_cast<void>(registered);
  auto* process = new Process;
  instance_.store(process, std::memory_order_release);
  process->Attach();
  return *process;
}

void Process::Attach() {
  ReportAtExit();
  if (hooked_ && engine_ != EngineKind::kNone) TurnOffExpandableSegments(options_);
  if (engine_ == EngineKind::kManaged) {
    if (const absl::Status status = tracer::EnableFaultTracing(); !status.ok()) {
      AddNote("faults were not recorded: " + std::string(status.message()));
    }
  }
  const std::vector<tracer::Device> devices = tracer::DescribeDevices();
  const char* engine = engine_ == EngineKind::kNone ? "observe" : EngineName(engine_);
  tracer::StartPublishing(engine, devices);
  tracer::AttachRuntime({engine, ProcessCounters().gpu_budget, devices, hooked_,
                         [this](bool recording) { OnRecording(recording); }});
  std::atexit(StopAtExit);
}

void Process::OnRecording(bool recording) {
  Gate().Set(LaunchGate::kRecording, recording);
  if (!hooked_ && (recording || engine_ != EngineKind::kManaged)) ObserveThroughCupti(recording);
  if (!recording) return;
  std::vector<AllocationTable::Entry> entries = allocations_.All();
  std::ranges::sort(entries, {}, [](const auto& entry) { return entry.allocation.id; });
  for (const AllocationTable::Entry& entry : entries) Announce(entry);
  kernels_.Announce();
}

std::unique_ptr<Device> Process::MakeDevice(CUcontext context) {
  EngineSetup setup{context};
  std::size_t total = 0;
  if (Cuda().CtxGetDevice(&setup.device) != CUDA_SUCCESS ||
      Cuda().DeviceTotalMem(&total, setup.device) != CUDA_SUCCESS) {
    return nullptr;
  }
  setup.card_bytes = total;
  setup.neighbours = [this, context] {
    std::vector<CUcontext> contexts = PeersOf(context);
    // A copy between devices needs no peer access.
    for (const Device* device : Devices()) contexts.push_back(device->setup().context);
    std::erase(contexts, context);
    return contexts;
  };
  setup.gpu_budget = GpuBudget(total);
  if (!options_.gpu_budget) ProcessCounters().gpu_budget = DeviceAllowance(setup, 0);
  if (options_.gpu_budget && options_.gpu_budget->Resolve(total) > total) {
    FOREFETCH_WARN_ONCE("--gpu-budget is more than the card's %s, which is the limit instead",
                        FormatBytes(total).c_str());
  }
#if FOREFETCH_MANAGED
  if (engine_ == EngineKind::kManaged) {
    if (!hooked_) ObserveThroughCupti(true);
    return std::make_unique<Device>(
        *this, setup,
        std::make_unique<managed::ManagedEngine>(setup, ledger_, host_copies_, options_),
        kManagedTraits.granularity);
  }
#endif
  if (!hooked_) {
    AddNote(
        "without the preload, the pinned engine only places memory; use `forefetch run` to stream "
        "it");
  }
  return std::make_unique<Device>(*this, setup,
                                  std::make_unique<pinned::PinnedEngine>(setup, ledger_, options_),
                                  kPinnedTraits.granularity);
}

Device* Process::FindDevice(CUcontext context) const {
  const absl::ReaderMutexLock lock(&mutex_);
  for (const auto& device : devices_) {
    if (device->setup().context == context) return device.get();
  }
  return nullptr;
}

Device* Process::FindCurrentDevice() const {
  CUcontext context = nullptr;
  Cuda().CtxGetCurrent(&context);
  return FindDevice(context);
}

Device* Process::CurrentDevice() {
  CUcontext context = nullptr;
  if (engine_ == EngineKind::kNone || Cuda().CtxGetCurrent(&context) != CUDA_SUCCESS ||
      context == nullptr) {
    return nullptr;
  }
  if (Device* device = FindDevice(context)) return device;
  const absl::MutexLock creating(&creation_mutex_);
  if (Device* device = FindDevice(context)) return device;
  std::unique_ptr<Device> device = MakeDevice(context);
  if (!device) return nullptr;
  if (profile_ && (hooked_ || engine_ == EngineKind::kManaged)) WarmStart(*profile_, *device);

  const absl::MutexLock lock(&mutex_);
  device->engine().SetCapturing(capturing_);
  if (kernel_seen_) {
    device->engine().NoteLaunchesSeen();
  } else if (hooked_) {
    Gate().Set(LaunchGate::kFirstLaunch, true);
  }
  return devices_.emplace_back(std::move(device)).get();
}

std::vector<Device*> Process::Devices() const {
  const absl::ReaderMutexLock lock(&mutex_);
  std::vector<Device*> devices;
  devices.reserve(devices_.size());
  for (const auto& device : devices_) devices.push_back(device.get());
  return devices;
}

void Process::NotePeer(CUcontext owner, CUcontext accessor) {
  const absl::MutexLock lock(&mutex_);
  const std::pair peer(owner, accessor);
  if (std::ranges::count(peers_, peer) == 0) peers_.push_back(peer);
}

std::vector<CUcontext> Process::PeersOf(CUcontext owner) const {
  const absl::ReaderMutexLock lock(&mutex_);
  std::vector<CUcontext> accessors;
  for (const auto& [known, accessor] : peers_) {
    if (known == owner) accessors.push_back(accessor);
  }
  return accessors;
}

void Process::DropDevice(CUcontext context) {
  kernels_.ForgetHandles();
  std::unique_ptr<Device> dropped;
  {
    const absl::MutexLock lock(&mutex_);
    std::erase_if(
        peers_, [&](const auto& peer) { return peer.first == context || peer.second == context; });
    const auto it = std::ranges::find(devices_, context,
                                      [](const auto& device) { return device->setup().context; });
    if (it == devices_.end()) return;
    dropped = std::move(*it);
    devices_.erase(it);
  }
  const ScopedContext current(context);
  dropped->Stop();
  Cuda().CtxSynchronize();
  dropped.reset();
}

void Process::Remember(const AllocationTable::Entry& entry) {
  allocations_.Add(entry);
  if (tracer::Recording()) Announce(entry);
}

std::optional<AllocationTable::Entry> Process::Forget(CUdeviceptr start) {
  std::optional<AllocationTable::Entry> entry = allocations_.Remove(start);
  if (entry && tracer::Recording())
    tracer::Record(tracer::Free{tracer::Now(), entry->allocation.id});
  return entry;
}

void Process::NoteKernelSeen() {
  const absl::MutexLock lock(&mutex_);
  kernel_seen_ = true;
  for (const auto& device : devices_) device->engine().NoteLaunchesSeen();
  Gate().Set(LaunchGate::kFirstLaunch, false);
}

void Process::SetCapturing(bool capturing) {
  if (capturing) Gate().Set(LaunchGate::kCapturing, true);
  {
    const absl::MutexLock lock(&mutex_);
    capturing_ = capturing;
  }
  for (Device* device : Devices()) device->engine().SetCapturing(capturing);
  if (!capturing) Gate().Set(LaunchGate::kCapturing, false);
}

}  // namespace forefetch
