// CUPTI's functions, loaded on first use.
#pragma once

#include <cupti_activity.h>
#include <cupti_callbacks.h>
#include <cupti_result.h>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#if FOREFETCH_MANAGED
#define FOREFETCH_CUPTI_MANAGED_FUNCTIONS(X) X(ActivityConfigureUnifiedMemoryCounter)
#else
#define FOREFETCH_CUPTI_MANAGED_FUNCTIONS(X)
#endif

// clang-format off
#define FOREFETCH_CUPTI_FUNCTIONS(X)                                                              \
  X(Subscribe) X(Unsubscribe) X(EnableCallback) X(GetTimestamp) X(GetResultString)                \
  X(ActivitySetAttribute) X(ActivityRegisterCallbacks) X(ActivityEnable) X(ActivityDisable)       \
  X(ActivityFlushAll) X(ActivityGetNextRecord) X(ActivityGetNumDroppedRecords)                    \
  FOREFETCH_CUPTI_MANAGED_FUNCTIONS(X)
// clang-format on

namespace forefetch::tracer {

struct CuptiApi {
#define FOREFETCH_MEMBER(name) decltype(&::cupti##name) name;
  FOREFETCH_CUPTI_FUNCTIONS(FOREFETCH_MEMBER)
#undef FOREFETCH_MEMBER

  // OK, or what `result` means for a user. `call` names the function that returned it.
  absl::Status Check(CUptiResult result, const char* call) const;
};

// No member is null.
absl::StatusOr<CuptiApi> LoadCupti();

}  // namespace forefetch::tracer
