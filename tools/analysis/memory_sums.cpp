#include "tools/analysis/memory_sums.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/units.h"
#include "tools/common/names.h"

namespace forefetch {
namespace {

using tracer::kNoAllocation;
using Match = TensorIndex::Match;
using Part = TensorIndex::Part;

constexpr std::size_t kMaxLabelShown = 200;
constexpr Bytes kBlockBytes = MiB(2);

// The first label in a range, and how many follow it.
std::string Summarise(const ProfileIndex::Labels* labels, std::uint64_t offset,
                      std::uint64_t size) {
  if (labels == nullptr) return "";
  std::string summary;
  std::size_t count = 0;
  labels->ForEachOverlap(offset, size, [&](std::string_view text, std::uint64_t /*bytes*/) {
    if (count++ == 0) summary = CleanText(text, kMaxLabelShown);
  });
  if (count > 1) absl::StrAppend(&summary, " and ", count - 1, " more");
  return summary;
}

}  // namespace

void MemorySums::Consumer::Vote(tracer::KernelId user) {
  if (lead == 0) kernel = user;
  lead = kernel == user ? lead + 1 : lead - 1;
}

void MemorySums::Used(const tracer::Launch& launch) {
  const bool votes = launch.kind == tracer::LaunchKind::kKernel;
  for (const tracer::Use& use : launch.uses) {
    if (use.doubtful || index_.FindAllocation(use.allocation) == nullptr) continue;
    if (votes) consumers_[use.allocation].Vote(launch.kernel);
    const auto count = [&](const Part& part) {
      if (part.tensor == nullptr) return;
      TensorSums& sums = tensors_[part.tensor->number];
      if (std::exchange(sums.last_use, launch.index) == launch.index) return;
      ++sums.tally.launches;
      if (votes) sums.consumer.Vote(launch.kernel);
    };
    index_.tensors().ForEachPart({use.allocation, use.offset},
                                 std::max<std::uint64_t>(use.length, 1), launch.time_ns,
                                 Match::kLive, count);
  }
}

void MemorySums::Faulted(std::uint64_t address, tracer::Place place, std::uint64_t time_ns,
                         const Tally& tally) {
  AllocationRow(place.allocation).tally += tally;
  const Life* tensor = index_.tensors().Find(place, time_ns);
  if (tensor != nullptr) tensors_[tensor->number].tally += tally;
  const std::string_view label = index_.LabelAt(place, tensor);
  if (!label.empty()) RowOf(analysis_.labels, label, kOthers) += tally;
  Row(analysis_.fault_blocks, RoundDown(address, kBlockBytes), [&] {
    return Analysis::Memory{
        .place = place, .address = address, .label = CleanText(label, kMaxLabelShown)};
  }).tally += tally;
}

void MemorySums::Missed(const tracer::Miss& miss) {
  ++AllocationRow(miss.allocation).tally.misses;
  const Life* tensor = index_.tensors().Find({miss.allocation, miss.offset}, miss.time_ns);
  if (tensor != nullptr) ++tensors_[tensor->number].tally.misses;
}

void MemorySums::Paged(Figure figure, tracer::Place place, std::uint64_t bytes,
                       std::uint64_t time_ns, Charge charge) {
  AllocationRow(place.allocation).tally.*figure += bytes;
  index_.tensors().ForEachPart(place, bytes, time_ns, Match::kLive, [&](const Part& part) {
    if (part.tensor != nullptr) tensors_[part.tensor->number].tally.*figure += part.bytes;
    if (charge == Charge::kConsumerToo) {
      Consumer& consumer = ConsumerOf(place.allocation, part.tensor);
      (figure == &Tally::bytes_to_gpu ? consumer.bytes_to_gpu : consumer.bytes_to_host) +=
          part.bytes;
    }
    const ProfileIndex::Labels* labels = index_.LabelsOf(place.allocation, part.tensor);
    if (labels == nullptr) return;
    labels->ForEachOverlap(part.place.offset, part.bytes,
                           [&](std::string_view text, std::uint64_t labelled) {
                             RowOf(analysis_.labels, text, kOthers).*figure += labelled;
                           });
  });
}

void MemorySums::Discarded(const tracer::Discard& discard) {
  AllocationRow(discard.allocation).tally.bytes_discarded += discard.bytes;
  const auto count = [this](const Part& part) {
    if (part.tensor != nullptr) tensors_[part.tensor->number].tally.bytes_discarded += part.bytes;
  };
  index_.tensors().ForEachPart({discard.allocation, discard.offset}, discard.bytes, discard.time_ns,
                               Match::kLiveOrFreed, count);
}

void MemorySums::Finish(absl::FunctionRef<void(tracer::KernelId, const Tally&)> charge) {
  const auto settle = [charge](const Consumer& consumer) {
    if (consumer.bytes_to_gpu == 0 && consumer.bytes_to_host == 0) return;
    charge(consumer.kernel,
           {.bytes_to_gpu = consumer.bytes_to_gpu, .bytes_to_host = consumer.bytes_to_host});
  };
  for (const auto& [id, consumer] : consumers_) settle(consumer);

  // The worst first, so that those are the ones that a full table lists.
  std::vector<std::pair<std::uint64_t, const TensorSums*>> ranked;
  ranked.reserve(tensors_.size());
  for (const auto& [number, sums] : tensors_) ranked.emplace_back(number, &sums);
  std::ranges::sort(ranked, std::greater{}, [](const auto& entry) {
    return std::pair(Harm(entry.second->tally), ~entry.first);
  });
  for (const auto& entry : ranked) {
    const std::uint64_t number = entry.first;
    settle(entry.second->consumer);
    const ProfileIndex::TensorSeries& series = index_.tensor_series().at(number);
    Analysis::Memory& row = Row(analysis_.tensors, number, [&] {
      const Life& tensor = *series.first;
      const ProfileIndex::Extent* extent = index_.FindAllocation(tensor.place.allocation);
      return Analysis::Memory{
          .place = tensor.place,
          .address = extent != nullptr ? extent->address + tensor.place.offset : 0,
          .size = tensor.size,
          .label = Summarise(index_.LabelsOf(tensor.place.allocation, &tensor), tensor.place.offset,
                             tensor.size)};
    });
    row.made += series.count;
    row.tally += entry.second->tally;
  }
}

MemorySums::Consumer& MemorySums::ConsumerOf(tracer::AllocationId id, const Life* tensor) {
  if (tensor != nullptr) return tensors_[tensor->number].consumer;
  return consumers_[index_.FindAllocation(id) != nullptr ? id : kNoAllocation];
}

Analysis::Memory& MemorySums::AllocationRow(tracer::AllocationId id) {
  const ProfileIndex::Extent* extent = index_.FindAllocation(id);
  return Row(analysis_.allocations, extent == nullptr ? kNoAllocation : id, [&] {
    return Analysis::Memory{.place = {id, 0},
                            .address = extent->address,
                            .size = extent->size,
                            .label = Summarise(index_.AllLabelsIn(id), 0, extent->size)};
  });
}

// The row for an id or an address, made by `describe` the first time.
template <typename Describe>
Analysis::Memory& MemorySums::Row(Analysis::MemoryTable& table, std::uint64_t id,
                                  Describe describe) {
  if (table.size() >= kMaxRows && !table.contains({process_, id})) id = kNoAllocation;
  const auto [row, added] = table.try_emplace({process_, id});
  if (added) {
    row->second = id == kNoAllocation ? Analysis::Memory{.label = kOthers} : describe();
    row->second.process = process_;
  }
  return row->second;
}

}  // namespace forefetch
