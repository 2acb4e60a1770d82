#include "tracer/cupti/activity_collector.h"

#include <algorithm>
#include <chrono>
#include <type_traits>
#include <utility>

#include "base/counters.h"
#include "base/log.h"
#include "tracer/cupti/clock.h"
#include "tracer/format/profile_format.h"
#include "tracer/support/lock.h"

namespace forefetch::tracer {
namespace {

constexpr std::uint64_t kPageBytes = 4096;

// Records are read through the layouts of CUDA 12.4, because each later one only appends fields.
// CUPTI's own iterator steps over whichever size it wrote.
#define FOREFETCH_SAME_OFFSET(Old, New, field) \
  static_assert(offsetof(CUpti_Activity##Old, field) == offsetof(CUpti_Activity##New, field))
#if CUDA_VERSION >= 12080
FOREFETCH_SAME_OFFSET(UnifiedMemoryCounter2, UnifiedMemoryCounter3, flags);
FOREFETCH_SAME_OFFSET(Memcpy5, Memcpy6, runtimeCorrelationId);
#endif
#if CUDA_VERSION >= 13000
FOREFETCH_SAME_OFFSET(Kernel9, Kernel10, name);
#endif
#undef FOREFETCH_SAME_OFFSET

template <typename Layout>
const Layout& As(const CUpti_Activity& record) {
  return reinterpret_cast<const Layout&>(record);
}

// CUPTI numbers the CPU 0xFFFFFFFF.
Processor ProcessorOf(std::uint32_t id) {
  return id < static_cast<std::uint32_t>(kMaxDevices) ? static_cast<Processor>(id) : kHost;
}

// A value from a newer CUPTI becomes kUnknown.
template <typename Enum>
Enum Known(std::uint32_t value, Enum last) {
  return value <= static_cast<std::uint32_t>(last) ? static_cast<Enum>(value) : Enum::kUnknown;
}

// A forced flush also delivers work that has not finished.
bool HasEnded(std::uint64_t start, std::uint64_t end) {
  return start != CUPTI_TIMESTAMP_UNKNOWN && end >= start;
}

bool IsDemand(const Migration& migration) {
  return migration.destination != kHost && (migration.cause == MigrationCause::kDemand ||
                                            migration.cause == MigrationCause::kDriverPrefetch);
}

}  // namespace

void ActivityCollector::SetTiming(bool on) {
  const Lock lock(&mutex_);
  SettleLocked(/*all=*/true);
  attributor_ = {};
  timing_ = on;
}

void ActivityCollector::SetKeepDemand(bool on) {
  const Lock lock(&mutex_);
  keep_demand_ = on;
  if (!on) demand_ = std::vector<DemandAccess>();
}

void ActivityCollector::BeginRecording(EventSink sink) {
  const Lock lock(&mutex_);
  sink_ = sink;
  kernels_.clear();
  recent_faults_.clear();
  faults_ = 0;
}

void ActivityCollector::Submitted(std::uint32_t correlation, LaunchIndex launch,
                                  Attributor::Expect expect) {
  const std::uint64_t now = Now();
  const Lock lock(&mutex_);
  if (timing_) attributor_.Submitted(correlation, launch, expect, now);
}

void ActivityCollector::Failed(std::uint32_t correlation) {
  const Lock lock(&mutex_);
  attributor_.Close(correlation);
}

void ActivityCollector::Finished(std::uint32_t correlation) {
  const Lock lock(&mutex_);
  attributor_.Finished(correlation);
}

void ActivityCollector::Consume(const CUpti_Activity& record) {
  const Lock lock(&mutex_);
  switch (record.kind) {
    case CUPTI_ACTIVITY_KIND_KERNEL:
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
      return OnKernel(As<CUpti_ActivityKernel9>(record));
    case CUPTI_ACTIVITY_KIND_MEMCPY: {
      const auto& copy = As<CUpti_ActivityMemcpy5>(record);
      const auto end = [&copy](std::uint8_t to_or_from_device, std::uint8_t to_or_from_array) {
        const bool host = copy.copyKind == to_or_from_device || copy.copyKind == to_or_from_array ||
                          copy.copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_HTOH;
        return host ? kHost : ProcessorOf(copy.deviceId);
      };
      return OnCopy(copy, end(CUPTI_ACTIVITY_MEMCPY_KIND_HTOD, CUPTI_ACTIVITY_MEMCPY_KIND_HTOA),
                    end(CUPTI_ACTIVITY_MEMCPY_KIND_DTOH, CUPTI_ACTIVITY_MEMCPY_KIND_ATOH));
    }
    case CUPTI_ACTIVITY_KIND_MEMCPY2: {
      const auto& copy = As<CUpti_ActivityMemcpyPtoP4>(record);
      return OnCopy(copy, ProcessorOf(copy.srcDeviceId), ProcessorOf(copy.dstDeviceId));
    }
    case CUPTI_ACTIVITY_KIND_MEMSET: {
      const auto& set = As<CUpti_ActivityMemset4>(record);
      return OnCopy(set, ProcessorOf(set.deviceId), ProcessorOf(set.deviceId));
    }
    case CUPTI_ACTIVITY_KIND_UNIFIED_MEMORY_COUNTER:
      return OnUnifiedMemory(As<CUpti_ActivityUnifiedMemoryCounter2>(record));
    default:
      return;
  }
}

void ActivityCollector::Lost(std::uint64_t records) {
  const Lock lock(&mutex_);
  Record(Loss{Now(), records});
}

void ActivityCollector::Settle(bool all) {
  const Lock lock(&mutex_);
  SettleLocked(all);
}

Attributor::Progress ActivityCollector::progress() const {
  const Lock lock(&mutex_);
  return attributor_.progress();
}

std::vector<DemandAccess> ActivityCollector::TakeDemand() {
  std::vector<DemandAccess> demand;
  {
    const Lock lock(&mutex_);
    demand.swap(demand_);
  }
  std::ranges::stable_sort(demand, {}, &DemandAccess::time_ns);
  return demand;
}

FaultList ActivityCollector::Faults(std::size_t newest) const {
  const Lock lock(&mutex_);
  const auto count = static_cast<std::ptrdiff_t>(std::min(newest, recent_faults_.size()));
  return {faults_, {recent_faults_.end() - count, recent_faults_.end()}};
}

void ActivityCollector::OnKernel(const CUpti_ActivityKernel9& record) {
  const Culprit culprit{attributor_.Close(record.correlationId), Intern(record.name)};
  if (!HasEnded(record.start, record.end)) return;
  const Processor device = ProcessorOf(record.deviceId);
  attributor_.Ran(device, record.start, record.end, culprit);
  Record(
      KernelRun{record.start, record.end, device, record.streamId, culprit.launch, culprit.kernel});
}

template <typename CopyRecord>
void ActivityCollector::OnCopy(const CopyRecord& record, Processor source, Processor destination) {
  const LaunchIndex launch = attributor_.Close(record.correlationId);
  if (!HasEnded(record.start, record.end)) return;
  const Processor device = ProcessorOf(record.deviceId);
  attributor_.Ran(device, record.start, record.end, {launch, kNoKernel});
  Record(Copy{record.start, record.end, device, record.streamId, launch, source, destination,
              record.bytes, std::is_same_v<CopyRecord, CUpti_ActivityMemset4>});
}

void ActivityCollector::OnUnifiedMemory(const CUpti_ActivityUnifiedMemoryCounter2& record) {
  const Processor source = ProcessorOf(record.srcId);
  const Processor destination = ProcessorOf(record.dstId);
  const Access access = Known(record.flags, Access::kPrefetch);
  const auto migrate = [&](Processor from, Processor to) {
    mutex_.AssertHeld();
    Attribute(Migration{record.start, record.end, from, to, record.address, record.value,
                        Known(record.flags, MigrationCause::kAccessCounters)});
  };
  switch (record.counterKind) {
    case CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_HTOD:
      return migrate(kHost, destination);
    case CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_DTOH:
      return migrate(source, kHost);
    case CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_DTOD:
      return migrate(source, destination);
    case CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_GPU_PAGE_FAULT: {
      const std::uint64_t groups = std::max<std::uint64_t>(+record.value, 1);
      ProcessCounters().gpu_faults += groups;
      Remember({record.start, record.address, source, access});
      return Attribute(GpuFault{record.start, record.end, source, record.address, access, groups});
    }
    case CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_CPU_PAGE_FAULT_COUNT:
      Remember({record.start, record.address, kHost, access});
      return Record(CpuFault{record.start, record.address, access, record.value});
    case CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_THRASHING:
      return Record(Thrashing{record.start, record.address, record.value,
                              (record.flags & CUPTI_ACTIVITY_FLAG_THRASHING_IN_CPU) != 0});
    case CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_THROTTLING:
      return Record(Throttling{record.start, record.end, record.address,
                               (record.flags & CUPTI_ACTIVITY_FLAG_THROTTLING_IN_CPU) != 0});
    case CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_REMOTE_MAP:
      return Record(RemoteMap{record.start, source, destination, record.address, record.value,
                              Known(record.flags, RemoteMapCause::kEviction)});
    default:
      return;
  }
}

void ActivityCollector::Remember(const RecentFault& fault) {
  ++faults_;
  recent_faults_.push_back(fault);
  if (recent_faults_.size() > kFaultsKept) recent_faults_.pop_front();
}

void ActivityCollector::Attribute(const Attributor::Held& held) {
  const auto* migration = std::get_if<Migration>(&held);
  const bool has_culprit =
      migration == nullptr || IsDemand(*migration) || migration->cause == MigrationCause::kEviction;
  if (!timing_ || !has_culprit) return Release(held);
  attributor_.Hold(held);
  if (attributor_.overfull()) SettleLocked(/*all=*/false);
}

void ActivityCollector::SettleLocked(bool all) {
  const auto release = [this](const Attributor::Held& held) {
    mutex_.AssertHeld();
    Release(held);
  };
  if (all) {
    attributor_.SettleAll(release);
  } else {
    attributor_.Settle(std::chrono::steady_clock::now(), release);
  }
}

void ActivityCollector::Release(const Attributor::Held& held) {
  Record(std::visit([](const auto& event) { return Event(event); }, held));
  if (!keep_demand_) return;
  DemandAccess access;
  if (const auto* fault = std::get_if<GpuFault>(&held)) {
    access = {fault->culprit.launch, fault->device, fault->address - fault->address % kPageBytes,
              kPageBytes, fault->time_ns};
  } else if (const auto& moved = std::get<Migration>(held); IsDemand(moved)) {
    access = {moved.culprit.launch, moved.destination, moved.address, moved.bytes, moved.time_ns};
  }
  if (access.launch == kNoLaunch) return;
  if (demand_.size() < kMaxDemand) {
    demand_.push_back(access);
  } else {
    FOREFETCH_WARN_ONCE("faults are arriving faster than they are learned from; some are ignored");
  }
}

void ActivityCollector::Record(const Event& event) {
  if (sink_ != nullptr) sink_(event);
}

KernelId ActivityCollector::Intern(const char* name) {
  if (name == nullptr || sink_ == nullptr) return kNoKernel;
  if (const auto known = kernels_.find(absl::string_view(name)); known != kernels_.end()) {
    return known->second;
  }
  const KernelId id = kFirstCuptiKernel + static_cast<KernelId>(kernels_.size());
  if (!sink_(KernelName{id, name})) return kNoKernel;
  kernels_.emplace(name, id);
  return id;
}

}  // namespace forefetch::tracer
