// A profile's events as uniform rows, and the formats that they are exported in.
#pragma once

#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "tools/analysis/profile_index.h"

namespace forefetch {

// A field that the event's kind lacks is empty. Views last as long as the index.
struct EventRow {
  std::string_view kind;
  std::int64_t time_ns = 0;  // Since the recording began.
  std::optional<std::uint64_t> duration_ns;
  std::optional<tracer::Processor> device;
  std::optional<std::uint32_t> lane;  // A stream, or for a range its thread.
  std::optional<std::uint64_t> address;
  tracer::Place place;
  std::optional<std::uint64_t> tensor;  // Its number. For a range, of the one with most of it.
  std::optional<std::uint64_t> bytes;
  std::optional<std::uint64_t> count;
  tracer::LaunchIndex launch = tracer::kNoLaunch;
  std::string_view kernel;
  std::string_view access;
  std::string_view cause;
  std::optional<tracer::Processor> source;
  std::optional<tracer::Processor> destination;
  std::string_view label;
  std::string detail;
};

// Visits the events in order of time. Memory is bounded, so one that the file holds more than
// 131,072 events late comes late.
absl::Status ForEachRow(const ProfileIndex& index, absl::FunctionRef<void(const EventRow&)> visit);

// "host" or "gpu0".
std::string ProcessorName(tracer::Processor processor);

absl::Status ExportCsv(const ProfileIndex& index, std::FILE* file);
// In the JSON trace event format, which Perfetto and chrome://tracing open.
absl::Status ExportPerfetto(const ProfileIndex& index, std::FILE* file);

}  // namespace forefetch
