// Events in the JSON trace event format: a "process" for the host and for each GPU, and in each a
// "thread" for every stream and kind of event.

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "tools/common/files.h"
#include "tools/common/names.h"
#include "tools/export/export_rows.h"

namespace forefetch {
namespace {

constexpr std::size_t kMaxTracks = 4096;
constexpr std::size_t kMaxLanes = 256;
constexpr std::uint64_t kMaxTime = std::numeric_limits<std::int64_t>::max() / 2;
// Perfetto takes a thread whose id is a process's for that process's main thread.
constexpr int kFirstThread = 10'000;

std::string Quote(std::string_view text) {
  return absl::StrCat("\"", absl::StrReplaceAll(Printable(text), {{"\\", "\\\\"}, {"\"", "\\\""}}),
                      "\"");
}

std::string Microseconds(std::uint64_t ns) {
  return absl::StrFormat("%d.%03d", ns / 1000, ns % 1000);
}

std::string TrackName(const EventRow& row) {
  if (row.kind.starts_with("range_")) return absl::StrCat("ranges of thread ", *row.lane);
  if (row.lane) return absl::StrCat("stream ", *row.lane);
  if (row.destination) return absl::StrCat(row.kind, " to ", ProcessorName(*row.destination));
  return std::string(row.kind);
}

std::string_view EventName(const EventRow& row) {
  if (row.kind == "range_begin") return row.detail;
  if ((row.kind == "kernel" || row.kind == "launch") && !row.kernel.empty()) return row.kernel;
  return row.cause.empty() ? row.kind : row.cause;
}

std::string Arguments(const EventRow& row) {
  std::string out;
  const auto add = [&out](const char* key, const auto& value) {
    absl::StrAppend(&out, out.empty() ? "\"" : ",\"", key, "\":", value);
  };
  if (row.address) add("address", Quote(FormatAddress(*row.address)));
  if (row.place.allocation != tracer::kNoAllocation) {
    add("allocation", row.place.allocation);
    add("offset", row.place.offset);
  }
  if (row.tensor) add("tensor", *row.tensor);
  if (row.bytes) add("bytes", *row.bytes);
  if (row.count) add("count", *row.count);
  if (row.launch != tracer::kNoLaunch) add("launch", row.launch);
  if (row.source) add("from", Quote(ProcessorName(*row.source)));
  if (row.destination) add("to", Quote(ProcessorName(*row.destination)));
  for (const auto& [key, text] : {std::pair{"kernel", row.kernel},
                                  {"access", row.access},
                                  {"label", row.label},
                                  {"detail", row.detail}}) {
    if (!text.empty() && text != EventName(row)) add(key, Quote(text));
  }
  return out;
}

class TraceWriter {
 public:
  explicit TraceWriter(std::FILE* file) : file_(file) {}

  void Write(const EventRow& row) {
    if (row.kind == "far_cost") return;  // Its duration is a cost, not a stretch of the run.
    const std::uint64_t start =
        std::min<std::uint64_t>(std::max<std::int64_t>(row.time_ns, 0), kMaxTime);
    const bool on_host = row.kind == "launch" || row.kind == "nccl";
    const int process = ProcessOf(on_host ? tracer::kHost : row.device.value_or(tracer::kHost));
    if (row.kind == "residency") return Emit(R"("C")", process, process, start, row);
    Track& track = TrackOf(process, TrackName(row));
    if (row.kind.starts_with("range_")) return WriteRangeEdge(track, start, row);

    const std::uint64_t duration = std::min(row.duration_ns.value_or(0), kMaxTime);
    if (Lane* lane = duration > 0 ? FreeLane(track, start) : nullptr) {
      lane->end_ns = start + duration;
      Emit(R"("X","dur":)" + Microseconds(duration), process, lane->thread, start, row);
    } else {
      Emit(R"("i","s":"t")", process, track.lanes.front().thread, start, row);
    }
  }

 private:
  struct Lane {
    int thread;
    std::uint64_t end_ns;
  };
  struct Track {
    int process;
    std::string name;
    std::vector<Lane> lanes;  // Never empty.
    std::uint64_t open_ranges = 0;
    std::uint64_t earliest_begin_ns = 0;
    std::uint64_t earliest_end_ns = 0;
  };

  // At equal times Perfetto puts ends before beginnings, which would leave an empty range open for
  // good. So a range lasts at least a nanosecond.
  void WriteRangeEdge(Track& track, std::uint64_t time_ns, const EventRow& row) {
    const int thread = track.lanes.front().thread;
    if (row.kind == "range_begin") {
      ++track.open_ranges;
      track.earliest_begin_ns = std::max(time_ns, track.earliest_begin_ns);
      track.earliest_end_ns = track.earliest_begin_ns + 1;
      Emit(R"("B")", track.process, thread, track.earliest_begin_ns, row);
    } else if (track.open_ranges > 0) {  // Or else it began before the recording did.
      --track.open_ranges;
      track.earliest_begin_ns = track.earliest_end_ns = std::max(time_ns, track.earliest_end_ns);
      Emit(absl::StrFormat(R"("ph":"E","pid":%d,"tid":%d,"ts":%s)", track.process, thread,
                           Microseconds(track.earliest_end_ns)));
    }
  }

  // Slices on one thread must not overlap, so concurrent ones take further lanes. Null past the
  // limit.
  Lane* FreeLane(Track& track, std::uint64_t start_ns) {
    for (Lane& lane : track.lanes) {
      if (lane.end_ns <= start_ns) return &lane;
    }
    return track.lanes.size() < kMaxLanes ? &AddLane(track) : nullptr;
  }

  Lane& AddLane(Track& track) {
    Lane& lane = track.lanes.emplace_back(Lane{++threads_ + kFirstThread, 0});
    Name("thread_name", track.process, lane.thread, track.name);
    return lane;
  }

  int ProcessOf(tracer::Processor processor) {
    const int process = processor + 2;
    if (processes_.insert(process).second)
      Name("process_name", process, process, ProcessorName(processor));
    return process;
  }

  Track& TrackOf(int process, std::string name) {
    if (tracks_.size() >= kMaxTracks && !tracks_.contains({process, name})) name = "others";
    Track& track = tracks_.try_emplace({process, name}, Track{process, name}).first->second;
    if (track.lanes.empty()) AddLane(track);
    return track;
  }

  void Name(const char* what, int process, int thread, std::string_view name) {
    Emit(absl::StrFormat(R"("ph":"M","name":"%s","pid":%d,"tid":%d,"args":{"name":%s})", what,
                         process, thread, Quote(name)));
  }

  void Emit(std::string_view phase, int process, int thread, std::uint64_t time_ns,
            const EventRow& row) {
    Emit(absl::StrFormat(R"("ph":%s,"pid":%d,"tid":%d,"ts":%s,"cat":"%s","name":%s,"args":{%s})",
                         phase, process, thread, Microseconds(time_ns), row.kind,
                         Quote(EventName(row)), Arguments(row)));
  }

  void Emit(const std::string& fields) {
    Put(file_, absl::StrCat(std::exchange(separator_, ",\n"), "{", fields, "}"));
  }

  std::FILE* file_;
  const char* separator_ = "\n";
  int threads_ = 0;
  absl::flat_hash_set<int> processes_;
  absl::flat_hash_map<std::pair<int, std::string>, Track> tracks_;
};

}  // namespace

absl::Status ExportPerfetto(const ProfileIndex& index, std::FILE* file) {
  Put(file, R"({"displayTimeUnit":"ns","traceEvents":[)");
  TraceWriter writer(file);
  absl::Status status = ForEachRow(index, [&writer](const EventRow& row) { writer.Write(row); });
  Put(file, "\n]}\n");
  return status;
}

}  // namespace forefetch
