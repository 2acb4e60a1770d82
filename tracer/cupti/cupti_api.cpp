#include "tracer/cupti/cupti_api.h"

#include <dlfcn.h>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "tracer/cupti/cupti_search.h"

namespace forefetch::tracer {
namespace {

const char* Meaning(CUptiResult result) {
  switch (result) {
    case CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED:
      return "another tool, such as torch.profiler or Nsight Systems, already holds CUPTI";
    case CUPTI_ERROR_INSUFFICIENT_PRIVILEGES:
      return "this user is not permitted to profile the GPU";
    case CUPTI_ERROR_UM_PROFILING_NOT_SUPPORTED:
    case CUPTI_ERROR_UM_PROFILING_NOT_SUPPORTED_ON_DEVICE:
      return "CUPTI cannot trace unified memory on this system";
    case CUPTI_ERROR_UM_PROFILING_NOT_SUPPORTED_ON_NON_P2P_DEVICES:
      return "CUPTI cannot trace unified memory across GPUs that are not peers; choose one with "
             "CUDA_VISIBLE_DEVICES";
    default:
      return "CUPTI failed";
  }
}

}  // namespace

absl::Status CuptiApi::Check(CUptiResult result, const char* call) const {
  if (result == CUPTI_SUCCESS) return absl::OkStatus();
  const char* name = nullptr;
  if (GetResultString(result, &name) != CUPTI_SUCCESS || name == nullptr) name = "error";
  return absl::UnavailableError(
      absl::StrCat(Meaning(result), " (", call, ": ", name, ", ", static_cast<int>(result), ")"));
}

absl::StatusOr<CuptiApi> LoadCupti() {
  const absl::StatusOr<CuptiLibrary> library = OpenCupti();
  if (!library.ok()) return library.status();
  CuptiApi api{};
  const char* missing = nullptr;
#define FOREFETCH_LOAD(name)                                                              \
  api.name = reinterpret_cast<decltype(api.name)>(dlsym(library->handle, "cupti" #name)); \
  if (api.name == nullptr) missing = "cupti" #name;
  FOREFETCH_CUPTI_FUNCTIONS(FOREFETCH_LOAD)
#undef FOREFETCH_LOAD
  if (missing != nullptr) {
    dlerror();  // NOLINT(concurrency-mt-unsafe): per thread. The program must not see our error.
    return absl::NotFoundError(absl::StrCat(library->path, " has no ", missing));
  }
  Verbose("using CUPTI from %s", library->path.c_str());
  return api;
}

}  // namespace forefetch::tracer
