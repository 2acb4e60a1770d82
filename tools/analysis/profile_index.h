// What a first pass over a profile learns, so that a second can name and place each event.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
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
  using Labels = tracer::LabelMap<std::string>;  // By offset in an allocation.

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
  std::uint64_t end_ns() const { return end_ns_; }
  std::uint64_t duration_ns() const { return end_ns_ - metadata().start_ns; }

  const absl::flat_hash_map<tracer::AllocationId, Extent>& allocations() const {
    return allocations_;
  }
  const std::vector<Span>& steps() const { return steps_; }
  const std::vector<Span>& ranges() const { return ranges_; }

  // These give null or "" for what the profile does not define.
  const Extent* FindAllocation(tracer::AllocationId id) const;
  const Labels* LabelsOf(tracer::AllocationId id) const;
  std::string_view LabelAt(tracer::Place place) const;
  std::string_view KernelName(tracer::KernelId id) const;

 private:
  explicit ProfileIndex(std::unique_ptr<tracer::ProfileReader> reader);

  template <typename T>
  void Note(const T& /*other*/) {}
  void Note(const tracer::Allocation& allocation);
  void Note(const tracer::KernelName& kernel);
  void Note(const tracer::Label& label);
  void Note(const tracer::Move& /*move*/) { has_moves_ = true; }
  void Note(const tracer::Step& step);
  void Note(const tracer::RangeBegin& begin);
  void Note(const tracer::RangeEnd& end);
  bool HasRoom(std::size_t used, std::size_t limit, const char* what);
  bool HasRoomForText(std::size_t bytes);
  void CloseSpans();

  std::unique_ptr<tracer::ProfileReader> reader_;
  tracer::ReadSummary summary_;
  std::vector<std::string> warnings_;
  std::vector<const char*> full_tables_;
  std::uint64_t end_ns_;
  bool has_moves_ = false;
  std::size_t text_bytes_ = 0;
  std::size_t label_count_ = 0;
  absl::flat_hash_map<tracer::AllocationId, Extent> allocations_;
  absl::flat_hash_map<tracer::AllocationId, Labels> labels_;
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
