// What the counters and a profile learn of a tensor, whoever has found it.
#pragma once

#include "base/counters.h"
#include "shim/memory/region.h"
#include "tracer/cupti/clock.h"
#include "tracer/record/recorder.h"

namespace forefetch {

inline void RecordTensor(const Region& region, Range tensor) {
  if (!tracer::Recording()) return;
  tracer::Record(
      tracer::Tensor{tracer::Now(), region.id, tensor.address - region.address, tensor.size});
}

inline void RecordTensorFree(const Region& region, Range tensor) {
  if (!tracer::Recording()) return;
  tracer::Record(tracer::TensorFree{tracer::Now(), region.id, tensor.address - region.address});
}

inline void CountAndRecordTensor(const Region& region, Range tensor) {
  ProcessCounters().tensors.fetch_add(1, std::memory_order_relaxed);
  RecordTensor(region, tensor);
}

}  // namespace forefetch
