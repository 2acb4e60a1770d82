#include "shim/runtime/kernel_table.h"

#include <charconv>

#include "base/driver.h"
#include "shim/runtime/guard.h"
#include "tracer/record/recorder.h"

namespace forefetch {
namespace {

constexpr std::size_t kWord = sizeof(CUdeviceptr);
constexpr std::size_t kMostParameters = 8192;

// A handle may be either kind, and each has its own queries.
template <typename Handle>
bool Describe(Handle handle, auto get_name, auto get_parameter, Kernel& kernel) {
  const char* name = nullptr;
  if (get_name(&name, handle) != CUDA_SUCCESS || name == nullptr) return false;
  kernel.name = name;
  CUresult result = CUDA_SUCCESS;
  for (Kernel::Parameter parameter{}; kernel.parameters.size() < kMostParameters;) {
    result = get_parameter(handle, kernel.parameters.size(), &parameter.offset, &parameter.size);
    if (result != CUDA_SUCCESS) break;
    kernel.parameters.push_back(parameter);
  }
  // The error for an index past the end is undocumented. Any other than the usual one must recur,
  // while the first index still answers.
  const auto ask = [&](std::size_t index) {
    Kernel::Parameter ignored{};
    return get_parameter(handle, index, &ignored.offset, &ignored.size);
  };
  kernel.layout_known =
      result == CUDA_ERROR_INVALID_VALUE ||
      (result != CUDA_SUCCESS && ask(kernel.parameters.size()) == result && ask(0) == CUDA_SUCCESS);
  return kernel.layout_known;
}

// In a mangled name, a template's argument that is a number ends with an E.
void FindFamily(Kernel& kernel) {
  std::string rest;
  const char* const end = kernel.name.data() + kernel.name.size();
  for (const char* at = kernel.name.data(); at != end;) {
    std::uint64_t number = 0;
    const char* after = std::from_chars(at, end, number).ptr;
    if (after != at && after != end && *after == 'E') {
      kernel.constants.push_back(number);
    } else {
      after = std::max(after, at + 1);
      rest.append(at, after);
    }
    at = after;
  }
  kernel.family = static_cast<std::uint64_t>(KeyOfKernel(rest));
}

}  // namespace

std::shared_ptr<const Kernel> KernelTable::Find(CUfunction function) {
  {
    const absl::ReaderMutexLock lock(&mutex_);
    if (const auto it = by_handle_.find(function); it != by_handle_.end()) return it->second;
  }
  const SpareCaptures spare;
  const auto kernel = std::make_shared<Kernel>();
  if (!Describe(reinterpret_cast<CUkernel>(function), Cuda().KernelGetName,
                Cuda().KernelGetParamInfo, *kernel)) {
    kernel->parameters.clear();
    Describe(function, Cuda().FuncGetName, Cuda().FuncGetParamInfo, *kernel);
  }
  if (!kernel->parameters.empty()) {
    const Kernel::Parameter& last = kernel->parameters.back();
    kernel->suspect = std::vector<std::atomic<bool>>((last.offset + last.size) / kWord);
  }
  kernel->walks_backwards = kernel->name.find("reverse_iterator") != std::string::npos;
  kernel->key = KeyOfKernel(kernel->name);
  FindFamily(*kernel);

  const absl::MutexLock lock(&mutex_);
  const auto [known, added] = ids_.try_emplace(kernel->name, ids_.size());
  kernel->id = known->second;
  if (added && tracer::Recording()) tracer::Record(tracer::KernelName{kernel->id, kernel->name});
  // A failure may be passing, or the handle may be bad.
  if (kernel->layout_known) by_handle_[function] = kernel;
  return kernel;
}

void KernelTable::ForgetHandles() {
  const absl::MutexLock lock(&mutex_);
  by_handle_.clear();
}

void KernelTable::Announce() const {
  const absl::ReaderMutexLock lock(&mutex_);
  for (const auto& [name, id] : ids_) tracer::Record(tracer::KernelName{id, name});
}

}  // namespace forefetch
