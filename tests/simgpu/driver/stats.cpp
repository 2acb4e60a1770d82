#include "tests/simgpu/driver/stats.h"

#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <map>

#include "tests/simgpu/driver/entry.h"
#include "tests/simgpu/driver/managed.h"
#include "tests/simgpu/driver/scheduler.h"

namespace simgpu {
namespace {

// Fills in the counts that are sums of others or sizes of tables.
Stats Snapshot() {
  Stats stats = Sim().stats;
  stats.bytes_to_gpu = stats.copied_to_gpu + stats.migrated_to_gpu;
  stats.bytes_to_host = stats.copied_to_host + stats.migrated_to_host;
  stats.driver_allocations = stats.managed_allocations + stats.device_allocations +
                             stats.host_allocations + stats.physical_allocations;
  stats.live_events = Sim().events.size();
  stats.live_streams = Sim().streams.size();
  for (const auto& [base, region] : Regions()) {
    ++(region.kind == Region::Kind::kMapping ? stats.live_mappings : stats.live_allocations);
    if (region.managed != nullptr) stats.managed_host_bytes += region.managed->BytesOnHost();
  }
  return stats;
}

CUresult GetCounter(const char* name, std::uint64_t* value) {
  Require(name != nullptr && value != nullptr);
  const Stats stats = Snapshot();
#define SIMGPU_PAIR(counter) {#counter, stats.counter},
  const std::map<std::string_view, std::uint64_t> counters{SIMGPU_COUNTERS(SIMGPU_PAIR)};
#undef SIMGPU_PAIR
  const auto found = counters.find(name);
  Require(found != counters.end(), CUDA_ERROR_NOT_FOUND);
  *value = found->second;
  return CUDA_SUCCESS;
}

void PrintCounts(std::FILE* file, const char* key,
                 const std::map<std::string, std::uint64_t>& counts, const char* end) {
  std::fprintf(file, "  \"%s\": {", key);
  const char* separator = "";
  for (const auto& [name, count] : counts) {
    std::fprintf(file, "%s\"%s\": %" PRIu64, separator, name.c_str(), count);
    separator = ", ";
  }
  std::fprintf(file, "}%s", end);
}

void PrintStats(std::FILE* file) {
  const Stats stats = Snapshot();
  std::fputs("{\n", file);
#define SIMGPU_PRINT(name) std::fprintf(file, "  \"" #name "\": %" PRIu64 ",\n", stats.name);
  SIMGPU_COUNTERS(SIMGPU_PRINT)
#undef SIMGPU_PRINT
  std::map<std::string, std::uint64_t> calls;
  for (const Entry* entry = Entry::First(); entry != nullptr; entry = entry->next) {
    if (entry->calls != 0) calls[entry->name] += entry->calls;
  }
  PrintCounts(file, "calls", calls, ",\n");
  PrintCounts(file, "sites", Sim().sites, "\n}\n");
}

// Runs after the program's exit handlers, and only in the process that called cuInit.
[[gnu::destructor]] void WriteStats() {
  if (Sim().process != getpid() || Config().stats_path.empty()) return;
  const std::lock_guard lock(Sim().mutex);
  FinishPrefetches();
  std::string path = Config().stats_path;
  if (const std::size_t at = path.find("%p"); at != std::string::npos) {
    path.replace(at, 2, std::to_string(getpid()));
  }
  std::FILE* file = std::fopen(path.c_str(), "we");
  if (file != nullptr) PrintStats(file);
  if (file == nullptr || std::fclose(file) != 0) std::perror(("simgpu: " + path).c_str());
}

}  // namespace

SIMGPU_EXPORT(simgpuGetCounter, , 0, kAlways, GetCounter, 2)

}  // namespace simgpu
