// Stands in front of NCCL's transfers, to count their bytes and to keep their buffers mapped: NCCL
// hands a buffer's address to its kernels and to peers in ways that launch arguments do not show.
//
// The few types needed are declared here, so that building takes no NCCL headers.
#include "shim/hooks/nccl.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <string_view>

#include "base/log.h"
#include "shim/hooks/call.h"
#include "shim/hooks/parameter_lists.h"
#include "shim/hooks/real_function.h"
#include "tracer/record/recorder.h"

namespace forefetch::hooks {
namespace {

using enum tracer::NcclOperation;
using Comm = void*;

enum NcclResult : std::uint8_t {
  kSuccess = 0,
  kUnhandledCudaError = 1,
  kSystemError = 2,
  kInProgress = 7,  // A non-blocking communicator's success.
};
// By ncclDataType_t.
constexpr std::array<std::uint8_t, 12> kElementBytes{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

struct Transfer {
  Comm communicator;
  const void* source;
  const void* destination;
  std::size_t count;
  int type;
  int peer = -1;
};

// NCCL's signatures, and what their arguments mean.
Transfer Reduction(const void* in, void* out, std::size_t count, int type, int /*op*/, Comm comm,
                   CUstream /*stream*/) {
  return {comm, in, out, count, type};
}
Transfer RootedReduction(const void* in, void* out, std::size_t count, int type, int /*op*/,
                         int root, Comm comm, CUstream /*stream*/) {
  return {comm, in, out, count, type, root};
}
Transfer Exchange(const void* in, void* out, std::size_t count, int type, Comm comm,
                  CUstream /*stream*/) {
  return {comm, in, out, count, type};
}
Transfer RootedExchange(const void* in, void* out, std::size_t count, int type, int root, Comm comm,
                        CUstream /*stream*/) {
  return {comm, in, out, count, type, root};
}
Transfer OneBuffer(void* buffer, std::size_t count, int type, int peer, Comm comm,
                   CUstream /*stream*/) {
  return {comm, buffer, buffer, count, type, peer};
}

// A communicator means something only to the copy of NCCL that holds `function`.
void Record(tracer::NcclOperation operation, const Transfer& transfer, const void* function) {
  const auto ask = [&](CachedSearch<FindNear>& search, const char* name) {
    int value = -1;
    auto* query = reinterpret_cast<int (*)(Comm, int*)>(search.From(function, name));
    return query != nullptr && query(transfer.communicator, &value) == kSuccess ? value : -1;
  };
  thread_local CachedSearch<FindNear> device;
  thread_local CachedSearch<FindNear> rank;
  thread_local CachedSearch<FindNear> ranks;
  const auto type = static_cast<std::size_t>(transfer.type);
  tracer::Record(tracer::NcclCall{
      .time_ns = tracer::Now(),
      .operation = operation,
      .device = ask(device, "ncclCommCuDevice"),
      .rank = ask(rank, "ncclCommUserRank"),
      .ranks = ask(ranks, "ncclCommCount"),
      .peer = transfer.peer,
      .bytes = transfer.count * (type < kElementBytes.size() ? kElementBytes.at(type) : 1)});
}

thread_local bool inside_nccl = false;  // NCCL builds some of its calls from others.

template <auto kDecode, typename... Arguments>
int Forward(const char* name, void* real, tracer::NcclOperation operation,
            Arguments... arguments) noexcept {
  auto* function = reinterpret_cast<int (*)(Arguments...)>(real);
  if (function == nullptr) {
    FOREFETCH_WARN_ONCE("%s was called, but no loaded library has it", name);
    return kSystemError;
  }
  if (inside_nccl) return function(arguments...);
  const Transfer transfer = kDecode(arguments...);
  const std::array buffers{Range{AddressOf(transfer.source)},
                           Range{AddressOf(transfer.destination)}};
  if (runtime::Escape(buffers, {}, [] { return CUDA_SUCCESS; }) != CUDA_SUCCESS) {
    return kUnhandledCudaError;
  }
  inside_nccl = true;
  const int result = function(arguments...);
  inside_nccl = false;
  if ((result != kSuccess && result != kInProgress) || !tracer::Recording()) return result;
  try {
    Record(operation, transfer, real);
  } catch (const std::exception& error) {
    FOREFETCH_WARN_ONCE("%s was not recorded: %s", name, error.what());
  }
  return result;
}

}  // namespace

// Columns: name without "nccl", operation, signature, number of parameters.
// clang-format off
#define FOREFETCH_NCCL_HOOKS(X)                        \
  X(AllReduce,     kAllReduce,     Reduction,       7) \
  X(Reduce,        kReduce,        RootedReduction, 8) \
  X(ReduceScatter, kReduceScatter, Reduction,       7) \
  X(Broadcast,     kBroadcast,     RootedExchange,  7) \
  X(Bcast,         kBroadcast,     OneBuffer,       6) \
  X(AllGather,     kAllGather,     Exchange,        6) \
  X(AlltoAll,      kAllToAll,      Exchange,        6) \
  X(Gather,        kGather,        RootedExchange,  7) \
  X(Scatter,       kScatter,       RootedExchange,  7) \
  X(Send,          kSend,          OneBuffer,       6) \
  X(Recv,          kReceive,       OneBuffer,       6)
// clang-format on

#define HOOK(id, operation, signature, count)                                                      \
  extern "C"                                                                                       \
      [[gnu::visibility("default")]] int nccl##id(LIST_##count(PARAMETER, decltype(&signature))) { \
    thread_local CachedSearch<FindForCaller> search;                                               \
    return Forward<signature>("nccl" #id, search.From(__builtin_return_address(0), "nccl" #id),    \
                              operation, LIST_##count(ARGUMENT, ));                                \
  }                                                                                                \
  static constinit std::atomic<void*> real_##id;                                                   \
  static int Bound##id(LIST_##count(PARAMETER, decltype(&signature))) {                            \
    return Forward<signature>("nccl" #id, real_##id, operation, LIST_##count(ARGUMENT, ));         \
  }
FOREFETCH_NCCL_HOOKS(HOOK)
#undef HOOK

void* NcclHook::Bind(void* found) const {
  void* known = nullptr;
  if (real->compare_exchange_strong(known, found) || known == found) return bound();
  FOREFETCH_WARN_ONCE(
      "a second copy of NCCL is not intercepted; if the program fails with an illegal address, use "
      "--no-stream");
  return nullptr;
}

const NcclHook* FindNcclHook(const char* symbol) {
#define HOOK(id, ...)                                                     \
  NcclHook{"nccl" #id, [] { return reinterpret_cast<void*>(&nccl##id); }, \
           [] { return reinterpret_cast<void*>(&Bound##id); }, &real_##id},
  static constexpr auto kTable = std::to_array({FOREFETCH_NCCL_HOOKS(HOOK)});
#undef HOOK
  const auto* hook = std::ranges::find(kTable, std::string_view(symbol), &NcclHook::symbol);
  return hook == kTable.end() ? nullptr : hook;
}

}  // namespace forefetch::hooks
