// What a first pass over a profile learns, so that a second can name and place each event.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_set.h"
#include "absl/status/statusor.h"
#include "tools/analysis/tensor_index.h"
#include "tracer/events/label_map.h"
#include "tracer/format/profile_reader.h"

namespace forefetch {

// A step or a named range. The GPU lags the host, so work belongs to a span by its launch index
// where it has one, and by time otherwise.
struct Span {
  std::string name;
  std::uint64_t start_ns = 0;
  std::uint64_t end_ns = 0;
  tracer::LaunchIndex first_launch = 0;
  tracer::LaunchIndex end_launch = tracer::kNoLaunch;
  bool outermost = true;
};

// Every table has a limit, so memory stays bounded whatever the file holds. Passing one is a
// warning: totals stay exact, and what is past the limit goes unnamed.
class ProfileIndex {
 public:
  struct Extent {
    std::uint64_t address;
    std::uint64_t size;
  };
  using Labels = tracer::LabelMap<std::string_view>;  // By offset in an allocation.
  // The tensors of one place, size and label, which share a number. A loop makes the same ones
  // again and again.
  struct TensorSeries {
    const TensorIndex::Life* first;
    std::uint64_t count;
  };

  // Reads the whole file, and prints its warnings on stderr.
  static absl::StatusOr<ProfileIndex> Build(const std::string& path);

  // The second pass.
  absl::Status Read(const char* doing, tracer::ProfileReader::Visitor visit) const;

  const std::string& path() const { return reader_->path(); }
  const tracer::Metadata& metadata() const { return reader_->metadata(); }
  const tracer::ReadSummary& summary() const { return summary_; }
  bool Recorded(tracer::Source source) const { return summary_.Of(source).recorded; }
  const std::vector<std::string>& warnings() const { return warnings_; }
  bool has_moves() const { return has_moves_; }
  bool has_tensors() const { return has_discards_ || tensors_made_ > 0; }
  std::uint64_t tensors_made() const { return tensors_made_; }
  std::uint64_t end_ns() const { return end_ns_; }
  std::uint64_t duration_ns() const { return end_ns_ - metadata().start_ns; }

  const absl::flat_hash_map<tracer::AllocationId, Extent>& allocations() const {
    return allocations_;
  }
  const TensorIndex& tensors() const { return tensors_; }
  const std::vector<TensorSeries>& tensor_series() const { return series_; }  // By number.
  const std::vector<Span>& steps() const { return steps_; }
  const std::vector<Span>& ranges() const { return ranges_; }

  // When to look up the tensor that a fault or migration at `time_ns` touched. The GPU lags the
  // host, which may have reused the place by then, so it is the time of the culprit's launch.
  std::uint64_t TimeForTensors(tracer::LaunchIndex culprit, std::uint64_t time_ns) const;

  // These give null or "" for what the profile does not define.
  const Extent* FindAllocation(tracer::AllocationId id) const;
  // A label that was put inside a live tensor names that tensor only. The others name the
  // allocation's own bytes: those in no tensor, or in one with no label. `tensor` may be null.
  const Labels* LabelsOf(tracer::AllocationId id, const TensorIndex::Life* tensor) const;
  std::string_view LabelAt(tracer::Place place, const TensorIndex::Life* tensor) const;
  const Labels* AllLabelsIn(tracer::AllocationId id) const;  // Of both kinds.
  std::string_view KernelName(tracer::KernelId id) const;

 private:
  explicit ProfileIndex(std::unique_ptr<tracer::ProfileReader> reader);

  template <typename T>
  void Note(const T& /*other*/) {}
  void Note(const tracer::Allocation& allocation);
  void Note(const tracer::Free& free) { tensors_.Remove(free); }
  void Note(const tracer::Tensor& tensor);
  void Note(const tracer::TensorFree& free) { tensors_.Remove(free); }
  void Note(const tracer::Discard& /*discard*/) { has_discards_ = true; }
  void Note(const tracer::Launch& launch);
  void Note(const tracer::KernelName& kernel);
  void Note(const tracer::Label& label);
  void Note(const tracer::Move& /*move*/) { has_moves_ = true; }
  void Note(const tracer::Step& step);
  void Note(const tracer::RangeBegin& begin);
  void Note(const tracer::RangeEnd& end);
  bool HasRoom(std::size_t used, std::size_t limit, const char* what);
  bool HasRoomForText(std::size_t bytes);
  void CloseSpans();
  void NumberTensors();

  std::unique_ptr<tracer::ProfileReader> reader_;
  tracer::ReadSummary summary_;
  std::vector<std::string> warnings_;
  std::vector<const char*> full_tables_;
  std::uint64_t end_ns_;
  bool has_moves_ = false;
  bool has_discards_ = false;
  std::uint64_t tensors_made_ = 0;
  std::size_t text_bytes_ = 0;
  std::size_t label_count_ = 0;
  absl::flat_hash_map<tracer::AllocationId, Extent> allocations_;
  TensorIndex tensors_;
  std::vector<TensorSeries> series_;
  std::vector<std::pair<tracer::LaunchIndex, std::uint64_t>> launch_times_;  // Only with tensors.
  absl::node_hash_set<std::string> label_texts_;
  absl::flat_hash_map<tracer::AllocationId, Labels> all_labels_;
  absl::flat_hash_map<tracer::AllocationId, Labels> allocation_labels_;
  absl::flat_hash_map<const TensorIndex::Life*, Labels> tensor_labels_;
  absl::flat_hash_map<tracer::KernelId, std::string> kernels_;
  std::vector<Span> steps_;
  std::vector<Span> ranges_;

  struct OpenRanges {
    std::vector<std::size_t> kept;  // Positions in ranges_.
    std::size_t past_limit = 0;
  };
  absl::flat_hash_map<std::uint32_t, OpenRanges> open_ranges_;
};

}  // namespace forefetch
