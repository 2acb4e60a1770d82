// Sums one profile's events by allocation, tensor, label and faulting block.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "tools/analysis/analysis.h"

namespace forefetch {

// Adds rows to the analysis for its latest process. Each `time_ns` says when to look for tensors.
class MemorySums {
 public:
  using Figure = std::uint64_t Tally::*;
  // Whether moved bytes also count towards the kernel that uses their memory most.
  enum class Charge : std::uint8_t { kMemoryOnly, kConsumerToo };

  MemorySums(Analysis& analysis, const ProfileIndex& index)
      : analysis_(analysis), index_(index), process_(analysis.processes.size() - 1) {}

  void Used(const tracer::Launch& launch);
  void Faulted(std::uint64_t address, tracer::Place place, std::uint64_t time_ns,
               const Tally& tally);
  void Missed(const tracer::Miss& miss);
  void Paged(Figure figure, tracer::Place place, std::uint64_t bytes, std::uint64_t time_ns,
             Charge charge);
  void Discarded(const tracer::Discard& discard);

  // Makes the tensors' rows, and hands over the bytes that are charged to each kernel.
  void Finish(absl::FunctionRef<void(tracer::KernelId, const Tally&)> charge);

 private:
  using Life = TensorIndex::Life;

  // A planned transfer runs beside kernels that have nothing to do with it, so it is charged to the
  // kernel that makes most of its memory's uses, found by Boyer and Moore's majority vote.
  struct Consumer {
    tracer::KernelId kernel = tracer::kNoKernel;
    std::uint64_t lead = 0;
    std::uint64_t bytes_to_gpu = 0;
    std::uint64_t bytes_to_host = 0;

    void Vote(tracer::KernelId user);
  };
  struct TensorSums {
    Tally tally;
    Consumer consumer;
    tracer::LaunchIndex last_use = tracer::kNoLaunch;
  };

  Consumer& ConsumerOf(tracer::AllocationId id, const Life* tensor);
  Analysis::Memory& AllocationRow(tracer::AllocationId id);
  template <typename Describe>
  Analysis::Memory& Row(Analysis::MemoryTable& table, std::uint64_t id, Describe describe);

  Analysis& analysis_;
  const ProfileIndex& index_;
  std::size_t process_;
  absl::flat_hash_map<tracer::AllocationId, Consumer> consumers_;
  absl::flat_hash_map<std::uint64_t, TensorSums> tensors_;  // By number.
};

}  // namespace forefetch
