// The reports of PyTorch's allocator: where tensors begin and end, and when they die.
#include "base/counters.h"
#include "shim/runtime/clean_stack.h"
#include "shim/runtime/guard.h"
#include "shim/runtime/process.h"
#include "shim/runtime/tensor_events.h"

namespace forefetch {

void Device::AddTensor(const Region& region, Range tensor) {
  RegionMap& regions = process_.regions();
  const absl::MutexLock lock(&tensor_mutex_);
  const RegionMap::Report report = regions.AddTensor(region, tensor, ProcessCounters().launches);
  if (report == RegionMap::Report::kIgnored) return;
  if (report == RegionMap::Report::kContradictory) {
    FOREFETCH_WARN_ONCE("the allocator's reports disagree; the block at %p will move whole",
                        reinterpret_cast<void*>(region.address));
    engine_->Revive(region.span());
    return;
  }
  if (report == RegionMap::Report::kFirst) engine_->Abandon(region.span());
  engine_->Revive({region.id, tensor});
  CountAndRecordTensor(region, tensor);

  const Bytes offset = tensor.address - region.address;
  if (region.identity.carved ||
      !granularity().Carves(region.size(), offset, offset + tensor.size) ||
      (carves_only_bulky_ && !IsBulky(region.size(), granularity().budget))) {
    return;
  }
  Carve(region);
}

bool Device::Carve(Region region) {
  if (!process_.regions().Carve(region)) return false;
  steering_.Remove(region);
  region.identity.carved = true;
  steering_.Add(region);
  return true;
}

void Device::DropTensor(const Region& region, Range tensor) {
  const absl::MutexLock lock(&tensor_mutex_);
  const std::optional<Range> dead =
      process_.regions().KillTensor(region, tensor, granularity().SegmentSize(region.size()));
  if (!dead) return;
  if (dead->size > 0) {
    engine_->Abandon({region.id, *dead});
    if (Gate().Has(LaunchGate::kPressure)) steering_.Abandon(*dead);
  }
  RecordTensorFree(region, tensor);
}

void Device::Touch(const Region& region, Range range) {
  const absl::MutexLock lock(&tensor_mutex_);
  for (const Range& tensor : process_.regions().Touch(region, range))
    engine_->Spare({region.id, tensor});
}

void runtime::ReportTensor(CUdeviceptr address, std::int64_t size) noexcept {
  Process* process = Process::Get();
  if (process == nullptr) return;
  const bool pressed = Gate().Has(LaunchGate::kPressure);
  if (!pressed && !process->regions().MayHoldLarge(address)) return;
  // Without the hooks, nothing shows which tensors a graph holds.
  if (!process->hooked() || size == 0) return;
  process->NoteTensorReport();
  const auto report = [&] {
    RegionMap& regions = process->regions();
    const auto entry = pressed ? regions.Find(address) : regions.FindLarge(address);
    if (!entry || !entry->owner) return;
    const Range tensor{address, size > 0 ? static_cast<Bytes>(size) : -static_cast<Bytes>(size)};
    if (entry->region.size() <= Granularity::kPage) {
      entry->owner->engine().NoteSmallTensor(tensor, size > 0);
    } else if (size > 0) {
      entry->owner->AddTensor(entry->region, tensor);
    } else {
      entry->owner->DropTensor(entry->region, tensor);
    }
  };
  // A small region's address does no harm in a later launch.
  if (pressed && process->regions().IsNearLarge(address)) {
    WithCleanStack([&] { Attempt(report); });
  } else {
    Attempt(report);
  }
}

}  // namespace forefetch
