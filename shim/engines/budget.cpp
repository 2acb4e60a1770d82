#include "shim/engines/budget.h"

#include "base/counters.h"
#include "base/driver.h"
#include "base/log.h"

namespace forefetch {

Bytes DeviceAllowance(const EngineSetup& setup, Bytes held) {
  std::size_t free = 0;
  std::size_t total = 0;
  if (Cuda().MemGetInfo(&free, &total) != CUDA_SUCCESS) free = Minus(setup.card_bytes, held);
  return std::min(setup.gpu_budget, Minus(held + free, Headroom(setup.card_bytes)));
}

void ExplainOutOfMemory(Bytes request) {
  FOREFETCH_WARN_ONCE(
      "out of memory: %s more fits neither on the GPU nor in the host budget of %s; see "
      "--host-budget",
      FormatBytes(request).c_str(), FormatBytes(ProcessCounters().host_budget).c_str());
}

bool Quota::Take(Bytes bytes) {
  Bytes taken = taken_.load();
  do {
    if (bytes > limit_ - taken) return false;
  } while (!taken_.compare_exchange_weak(taken, taken + bytes));
  return true;
}

bool HostLedger::Take(Bytes bytes) {
  if (!Reserve(bytes)) return false;
  Redeem(bytes);
  return true;
}

void HostLedger::Redeem(Bytes bytes) {
  AddWithPeak(ProcessCounters().host_bytes, ProcessCounters().peak_host_bytes, bytes);
}

void HostLedger::Return(Bytes bytes) {
  quota_.Return(bytes);
  Pawn(bytes);
}

void HostLedger::Pawn(Bytes bytes) { ProcessCounters().host_bytes -= bytes; }

}  // namespace forefetch
