// Reports an engine's transfers, misses and discards to the counters and to the profile.
#pragma once

#include "base/counters.h"
#include "shim/engines/device_engine.h"
#include "tracer/cupti/clock.h"
#include "tracer/record/recorder.h"

namespace forefetch {

// `move` ends now.
inline void ReportMove(tracer::Move move) {
  Counters& counters = ProcessCounters();
  if (move.direction == tracer::Direction::kToGpu) {
    (move.clean ? counters.bytes_unpacked : counters.bytes_to_gpu) += move.bytes;
    // A packed copy that crosses the link counts when it is unpacked.
    if (move.cause == tracer::MoveCause::kPlan && move.packed == move.clean) ++counters.prefetches;
  } else {
    (move.clean ? counters.bytes_found_clean : counters.bytes_to_host) += move.bytes;
  }
  if (!tracer::Recording()) return;
  move.end_ns = tracer::Now();
  tracer::Record(move);
}

inline void ReportMiss(const Work& work, tracer::Place place, Bytes bytes, std::uint64_t since_ns) {
  ++ProcessCounters().misses;
  if (!tracer::Recording()) return;
  tracer::Record(tracer::Miss{since_ns, work.index, work.kernel_id, place.allocation, bytes,
                              tracer::Now() - since_ns, place.offset});
}

inline void ReportDiscard(CUdevice device, tracer::Place place, Bytes bytes) {
  ProcessCounters().bytes_discarded += bytes;
  if (!tracer::Recording()) return;
  tracer::Record(tracer::Discard{tracer::Now(), device, place.allocation, place.offset, bytes});
}

}  // namespace forefetch
