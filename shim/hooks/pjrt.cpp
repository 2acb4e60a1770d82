#include "shim/hooks/pjrt.h"

#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/time/clock.h"
#include "shim/hooks/pjrt_abi.h"
#include "shim/runtime/guard.h"
#include "shim/runtime/jax.h"

namespace forefetch::hooks {
namespace {

using pjrt::Query;
using pjrt::Slot;
using Entry = const pjrt::Table* (*)();

constexpr absl::Duration kLongestWaitForArrays = absl::Seconds(2);

constinit std::atomic<Entry> real_entry = nullptr;
constinit std::atomic<const pjrt::Table*> real_table = nullptr;
constinit std::atomic<void*> followed_client = nullptr;

std::span<const pjrt::Function> FunctionsOf(const pjrt::Table* table) {
  return {reinterpret_cast<const pjrt::Function*>(table + 1),
          Minus(table->header.size, sizeof *table) / sizeof(pjrt::Function)};
}

void* Forward(Slot slot, void* arguments) {
  return FunctionsOf(real_table)[static_cast<std::size_t>(slot)](arguments);
}

// A question of our own, whose failure is nobody's concern.
template <typename Result = void*>
std::optional<Result> Ask(Slot slot, void* object) {
  Query<Result> query{.object = object};
  Query<> error{.object = Forward(slot, &query)};
  if (error.object == nullptr) return query.result;
  Forward(Slot::kErrorDestroy, &error);
  return std::nullopt;
}

std::optional<Jax::Statistics> ReadStatistics(void* device) {
  const auto stats = Ask<pjrt::MemoryStats>(Slot::kDeviceMemoryStats, device);
  if (!stats || !stats->largest.is_set || !stats->in_pools.is_set) return std::nullopt;
  return Jax::Statistics{
      static_cast<Bytes>(stats->in_use), static_cast<Bytes>(stats->largest.value),
      static_cast<Bytes>(stats->in_pools.value),
      stats->largest_free.is_set ? static_cast<Bytes>(stats->largest_free.value) : 0};
}

// Its other allocators give each array its own allocation, or map one memory at several addresses.
bool UsesPoolsAlone(const pjrt::ClientCreate& create) {
  return std::ranges::all_of(
      std::span(create.options, create.option_count), [](const pjrt::Option& option) {
        const std::string_view name(option.name, option.name_size);
        if (name == "num_nodes")
          return option.type == pjrt::Option::kInteger && option.integer <= 1;
        if (name != "allocator" || option.type != pjrt::Option::kText) return true;
        const std::string_view kind(option.text, option.value_size);
        return kind == "default" || kind == "bfc";
      });
}

void* CreateClient(void* arguments) {
  const auto& create = *static_cast<pjrt::ClientCreate*>(arguments);
  bool follows = false;
  Attempt([&] {
    follows =
        UsesPoolsAlone(create) && Jax::Get().Expect(reinterpret_cast<void*>(real_entry.load()));
  });
  void* error = Forward(Slot::kClientCreate, arguments);
  if (!follows) return error;
  Attempt([&] {
    const auto devices =
        error == nullptr ? Ask<pjrt::Devices>(Slot::kClientDevices, create.client) : std::nullopt;
    if (!devices || devices->count != 1 || !ReadStatistics(devices->list[0])) {
      Jax::Get().Detach();
      return;
    }
    Jax::Get().Attach([device = devices->list[0]] { return ReadStatistics(device); });
    followed_client = create.client;
  });
  return error;
}

void* DestroyClient(void* arguments) {
  void* client = static_cast<Query<>*>(arguments)->object;
  if (client != nullptr && followed_client.compare_exchange_strong(client, nullptr))
    Attempt([] { Jax::Get().Detach(); });
  return Forward(Slot::kClientDestroy, arguments);
}

// An array has an address only once it has been computed, and asking earlier may crash.
bool HasAddress(void* array, absl::Time deadline) {
  const std::optional<void*> event = Ask(Slot::kBufferReadyEvent, array);
  if (!event) return false;
  const auto ready = [&] { return Ask<bool>(Slot::kEventIsReady, *event).value_or(false); };
  while (!ready() && absl::Now() < deadline) absl::SleepFor(absl::Microseconds(50));
  const bool computed = ready() && Ask(Slot::kEventError, *event);
  Ask(Slot::kEventDestroy, *event);
  return computed;
}

void LearnArrays(std::span<void* const> arrays) {
  Jax& jax = Jax::Get();
  const auto learn = [&](void* array, Bytes size, absl::Time deadline) {
    if (!HasAddress(array, deadline)) return false;
    if (const std::optional<void*> address = Ask(Slot::kBufferAddress, array))
      jax.AddArray(array, {reinterpret_cast<CUdeviceptr>(*address), size});
    return true;
  };
  std::vector<std::pair<void*, Bytes>> pending;
  Bytes pending_bytes = 0;
  for (void* array : arrays) {
    if (jax.Knows(array)) continue;
    const Bytes size = Ask<std::size_t>(Slot::kBufferSize, array).value_or(0);
    if (size == 0 || learn(array, size, absl::InfinitePast())) continue;
    pending.emplace_back(array, size);
    pending_bytes += size;
  }
  // A training step's arguments are the results of the step before.
  if (!jax.WouldHinder(pending_bytes)) return;
  const absl::Time deadline = absl::Now() + kLongestWaitForArrays;
  for (const auto& [array, size] : pending) learn(array, size, deadline);
}

void* Execute(void* arguments) {
  const auto& execute = *static_cast<pjrt::Execute*>(arguments);
  if (followed_client == nullptr || execute.device_count != 1 || execute.argument_count == 0)
    return Forward(Slot::kExecute, arguments);
  const std::span<void* const> arrays(execute.arguments[0], execute.argument_count);
  Attempt([&] { LearnArrays(arrays); });
  void* error = Forward(Slot::kExecute, arguments);
  // Those that were donated are results now, or free.
  Attempt([&] {
    for (void* array : arrays) {
      if (Ask<bool>(Slot::kBufferIsDeleted, array).value_or(true)) Jax::Get().RemoveArray(array);
    }
  });
  return error;
}

// Each of these ends the array's claim to its memory.
template <Slot kSlot>
void* GiveUpArray(void* arguments) {
  if (followed_client != nullptr)
    Attempt([&] { Jax::Get().RemoveArray(static_cast<Query<>*>(arguments)->object); });
  return Forward(kSlot, arguments);
}

void* ClearStatistics(void* arguments) {
  Attempt([] { Jax::Get().RememberLargest(); });
  return Forward(Slot::kDeviceClearMemoryStats, arguments);
}

const pjrt::Table* Wrap(const pjrt::Table* real) {
  if (real == nullptr || real->major != 0 ||
      FunctionsOf(real).size() <= static_cast<std::size_t>(Slot::kBufferAddress)) {
    return real;
  }
  real_table = real;
  void* copy = new (std::nothrow) char[real->header.size];
  if (copy == nullptr) return real;
  auto* table = static_cast<pjrt::Table*>(std::memcpy(copy, real, real->header.size));
  const std::span functions(reinterpret_cast<pjrt::Function*>(table + 1), FunctionsOf(real).size());
  const auto replace = [&](Slot slot, pjrt::Function ours) {
    const auto index = static_cast<std::size_t>(slot);
    if (index < functions.size() && functions[index] != nullptr) functions[index] = ours;
  };
  replace(Slot::kClientCreate, CreateClient);
  replace(Slot::kClientDestroy, DestroyClient);
  replace(Slot::kExecute, Execute);
  replace(Slot::kBufferDestroy, GiveUpArray<Slot::kBufferDestroy>);
  replace(Slot::kBufferDelete, GiveUpArray<Slot::kBufferDelete>);
  replace(Slot::kBufferDonate, GiveUpArray<Slot::kBufferDonate>);
  replace(Slot::kBufferBitcast, GiveUpArray<Slot::kBufferBitcast>);
  replace(Slot::kDeviceClearMemoryStats, ClearStatistics);
  return table;
}

const pjrt::Table* GetApi() {
  static const pjrt::Table* const kTable = Wrap(real_entry.load()());
  return kTable;
}

}  // namespace

void* BindPjrt(void* found) noexcept {
  Dl_info library{};
  if (found == nullptr || dladdr(found, &library) == 0 || library.dli_fname == nullptr ||
      std::strstr(library.dli_fname, "xla_cuda_plugin") == nullptr) {
    return nullptr;
  }
  const auto entry = reinterpret_cast<Entry>(found);
  Entry first = nullptr;
  const bool bound = real_entry.compare_exchange_strong(first, entry) || first == entry;
  return bound ? reinterpret_cast<void*>(&GetApi) : nullptr;
}

}  // namespace forefetch::hooks
