#include "tools/analysis/profile_index.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/units.h"
#include "tools/common/files.h"
#include "tools/common/names.h"

namespace forefetch {
namespace {

constexpr std::size_t kMaxAllocations = std::size_t{1} << 19;
constexpr std::size_t kMaxTensors = std::size_t{1} << 21;
constexpr std::size_t kMaxLaunchTimes = std::size_t{1} << 22;
constexpr std::size_t kMaxKernels = std::size_t{1} << 16;
constexpr std::size_t kMaxSpans = std::size_t{1} << 16;
constexpr std::size_t kMaxNameBytes = MiB(32);

template <typename Map, typename Key>
auto* FindOrNull(const Map& map, Key key) {
  const auto entry = map.find(key);
  return entry == map.end() ? nullptr : &entry->second;
}

}  // namespace

ProfileIndex::ProfileIndex(std::unique_ptr<tracer::ProfileReader> reader)
    : reader_(std::move(reader)), end_ns_(reader_->metadata().start_ns) {}

absl::StatusOr<ProfileIndex> ProfileIndex::Build(const std::string& path) {
  auto reader = tracer::ProfileReader::Open(path);
  if (!reader.ok()) return reader.status();
  ProfileIndex index(*std::move(reader));
  const auto note = [&index](const auto& event) {
    if constexpr (requires { event.time_ns; })
      index.end_ns_ = std::max(index.end_ns_, event.time_ns);
    if constexpr (requires { event.end_ns; }) index.end_ns_ = std::max(index.end_ns_, event.end_ns);
    index.Note(event);
  };
  auto summary = ReadWithProgress(*index.reader_, "Reading",
                                  [&note](const tracer::Event& event) { std::visit(note, event); });
  if (!summary.ok()) return summary.status();
  index.summary_ = *std::move(summary);
  index.CloseSpans();
  index.NumberTensors();
  std::ranges::sort(index.launch_times_);

  if (!index.summary_.complete) index.warnings_.push_back(index.summary_.warning);
  if (index.summary_.dropped > 0) {
    index.warnings_.push_back(absl::StrCat(path, " lost ", FormatCount(index.summary_.dropped),
                                           " events to full buffers, so its counts are low"));
  }
  for (const std::string& warning : index.warnings_) Warn("%s", Printable(warning).c_str());
  return index;
}

absl::Status ProfileIndex::Read(const char* doing, tracer::ProfileReader::Visitor visit) const {
  return ReadWithProgress(*reader_, doing, visit).status();
}

const ProfileIndex::Extent* ProfileIndex::FindAllocation(tracer::AllocationId id) const {
  return FindOrNull(allocations_, id);
}

std::uint64_t ProfileIndex::TimeForTensors(tracer::LaunchIndex culprit,
                                           std::uint64_t time_ns) const {
  const auto launch = std::ranges::lower_bound(launch_times_, std::pair(culprit, std::uint64_t{0}));
  return launch != launch_times_.end() && launch->first == culprit ? launch->second : time_ns;
}

const ProfileIndex::Labels* ProfileIndex::LabelsOf(tracer::AllocationId id,
                                                   const TensorIndex::Life* tensor) const {
  const Labels* own = FindOrNull(tensor_labels_, tensor);
  return own != nullptr ? own : FindOrNull(allocation_labels_, id);
}

std::string_view ProfileIndex::LabelAt(tracer::Place place, const TensorIndex::Life* tensor) const {
  const Labels* labels = LabelsOf(place.allocation, tensor);
  const std::string_view* text = labels == nullptr ? nullptr : labels->Find(place.offset);
  return text == nullptr ? std::string_view() : *text;
}

const ProfileIndex::Labels* ProfileIndex::AllLabelsIn(tracer::AllocationId id) const {
  return FindOrNull(all_labels_, id);
}

std::string_view ProfileIndex::KernelName(tracer::KernelId id) const {
  const std::string* name = FindOrNull(kernels_, id);
  return name == nullptr ? std::string_view() : *name;
}

void ProfileIndex::Note(const tracer::Allocation& allocation) {
  if (allocation.id == tracer::kNoAllocation) return;
  if (!HasRoom(allocations_.size(), kMaxAllocations, "allocations")) return;
  allocations_.try_emplace(allocation.id, Extent{allocation.address, allocation.size});
}

void ProfileIndex::Note(const tracer::Tensor& tensor) {
  if (tensors_.Add(tensor, HasRoom(tensors_.lives().size(), kMaxTensors, "tensors"))) {
    ++tensors_made_;
  }
}

void ProfileIndex::Note(const tracer::Launch& launch) {
  if (tensors_made_ == 0 || launch.index == tracer::kNoLaunch) return;
  if (launch_times_.size() < kMaxLaunchTimes)
    launch_times_.emplace_back(launch.index, launch.time_ns);
}

void ProfileIndex::Note(const tracer::KernelName& kernel) {
  if (kernels_.contains(kernel.id) || !HasRoom(kernels_.size(), kMaxKernels, "kernels")) return;
  std::string name = ReadableKernelName(kernel.name);
  if (HasRoomForText(name.size())) kernels_.emplace(kernel.id, std::move(name));
}

// Memory goes by the last name that it was given, so a removal leaves it named.
void ProfileIndex::Note(const tracer::Label& label) {
  if (label.text.empty() || label.place.allocation == tracer::kNoAllocation) return;
  if (!HasRoom(label_count_++, tracer::kMaxLabels, "labels")) return;
  std::string clean = CleanText(label.text, tracer::kMaxLabelBytes);
  if (!HasRoomForText(clean.size())) return;
  const std::string_view text = *label_texts_.insert(std::move(clean)).first;
  const auto [id, offset] = label.place;
  const TensorIndex::Life* tensor = tensors_.Find(label.place, label.time_ns);
  const bool inside =
      tensor != nullptr && label.size <= tensor->size - (offset - tensor->place.offset);
  (inside ? tensor_labels_[tensor] : allocation_labels_[id]).Set(offset, label.size, text);
  all_labels_[id].Set(offset, label.size, text);
}

void ProfileIndex::Note(const tracer::Step& step) {
  if (!HasRoom(steps_.size(), kMaxSpans, "steps")) return;
  steps_.push_back({.start_ns = step.time_ns, .first_launch = step.launch});
}

void ProfileIndex::Note(const tracer::RangeBegin& begin) {
  if (!HasRoom(ranges_.size(), kMaxSpans, "ranges")) {
    const auto open = open_ranges_.find(begin.thread);
    if (open != open_ranges_.end()) ++open->second.past_limit;
    return;
  }
  std::vector<std::size_t>& open = open_ranges_[begin.thread].kept;
  std::string name = CleanText(begin.name, tracer::kMaxLabelBytes);
  ranges_.push_back({.name = HasRoomForText(name.size()) ? std::move(name) : "",
                     .start_ns = begin.time_ns,
                     .first_launch = begin.next_launch,
                     .outermost = open.empty()});
  open.push_back(ranges_.size() - 1);
}

void ProfileIndex::Note(const tracer::RangeEnd& end) {
  const auto entry = open_ranges_.find(end.thread);
  if (entry == open_ranges_.end()) return;  // It began before the recording did.
  OpenRanges& open = entry->second;
  if (open.past_limit > 0) {
    --open.past_limit;
  } else if (!open.kept.empty()) {
    ranges_[open.kept.back()].end_ns = end.time_ns;
    ranges_[open.kept.back()].end_launch = end.next_launch;
    open.kept.pop_back();
  }
}

bool ProfileIndex::HasRoom(std::size_t used, std::size_t limit, const char* what) {
  if (used < limit) return true;
  if (std::ranges::find(full_tables_, what) == full_tables_.end()) {
    full_tables_.push_back(what);
    warnings_.push_back(absl::StrCat(path(), " has over ", FormatCount(limit), " ", what,
                                     "; the rest are counted but not listed by name"));
  }
  return false;
}

bool ProfileIndex::HasRoomForText(std::size_t bytes) {
  return HasRoom(text_bytes_ += bytes, kMaxNameBytes, "bytes of names");
}

void ProfileIndex::CloseSpans() {
  for (const auto& [thread, open] : std::exchange(open_ranges_, {})) {
    for (const std::size_t position : open.kept) ranges_[position].end_ns = end_ns_;
  }
  std::ranges::stable_sort(ranges_, {}, &Span::start_ns);
  if (steps_.empty()) return;

  // The first Step comes once a plan is in force, so what precedes it is loading and learning.
  std::ranges::stable_sort(steps_, {}, &Span::first_launch);
  steps_.insert(steps_.begin(), {.name = "before replay", .start_ns = metadata().start_ns});
  for (std::size_t i = 1; i < steps_.size(); ++i) {
    steps_[i].name = absl::StrCat(i);
    steps_[i - 1].end_ns = steps_[i].start_ns;
    steps_[i - 1].end_launch = steps_[i].first_launch;
  }
  steps_.back().end_ns = end_ns_;
}

void ProfileIndex::NumberTensors() {
  using Key = std::tuple<tracer::AllocationId, std::uint64_t, std::uint64_t, std::string_view>;
  absl::flat_hash_map<Key, std::uint64_t> numbers;
  for (TensorIndex::Life& tensor : tensors_.lives()) {
    const Labels* labels = FindOrNull(tensor_labels_, &tensor);
    const std::string_view label = labels != nullptr ? labels->entries().begin()->second.value : "";
    const Key key(tensor.place.allocation, tensor.place.offset, tensor.size, label);
    tensor.number = numbers.try_emplace(key, series_.size()).first->second;
    if (tensor.number == series_.size()) series_.push_back({&tensor, 0});
    ++series_[tensor.number].count;
  }
}

}  // namespace forefetch
