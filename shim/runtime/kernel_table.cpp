#include "shim/runtime/kernel_table.h"

#include <cstring>

#include "base/driver.h"
#include "tracer/record/recorder.h"

namespace forefetch {
namespace {

constexpr std::size_t kWord = sizeof(CUdeviceptr);
constexpr std::size_t kMostParameters = 8192;
// Convolutions pass a base less its padding, and iterators pass an end.
constexpr Bytes kMargin = MiB(2);
// A pointer that a kernel is given has at least this alignment, nearly always.
constexpr CUdeviceptr kUsualAlignment = 16;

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

class Scanner {
 public:
  Scanner(const Kernel& kernel, const AllocationTable& table, MentionList& mentions)
      : kernel_(kernel), table_(table), mentions_(mentions) {}

  // `offset` is where these bytes lie among the kernel's arguments.
  void Scan(const void* bytes, std::size_t size, std::size_t offset) {
    for (std::size_t at = 0; at + kWord <= size; at += kWord) {
      CUdeviceptr word = 0;
      std::memcpy(&word, static_cast<const char*>(bytes) + at, kWord);
      if (table_.MayHold(word)) Consider(word, (offset + at) / kWord);
    }
  }

 private:
  void Consider(CUdeviceptr word, std::size_t index) {
    const std::optional<AllocationTable::Entry> entry = table_.Find(word, kMargin);
    const bool tracked = index < kernel_.suspect.size();
    // A small integer beside padding that still holds the upper half of an old pointer.
    const bool half = word % GiB(4) != 0 && word % GiB(4) < KiB(64);
    const bool odd = word % 2 != 0;
    if (tracked && (half || odd)) kernel_.suspect[index].store(true, std::memory_order_relaxed);
    if (!entry) return;

    const bool inside = entry->Holds(word);
    const bool doubtful =
        !inside || (tracked && kernel_.suspect[index].load(std::memory_order_relaxed) &&
                    (half || word % kUsualAlignment != 0));
    const Bytes offset = inside ? word - entry->allocation.address : 0;
    for (Mention& known : mentions_) {
      if (known.entry.allocation.id != entry->allocation.id) continue;
      if (doubtful || (known.offset == offset && !known.doubtful)) return;
      if (!known.doubtful) continue;
      known = {*entry, offset};
      return;
    }
    mentions_.push_back({*entry, offset, 0, doubtful});
  }

  const Kernel& kernel_;
  const AllocationTable& table_;
  MentionList& mentions_;
};

}  // namespace

std::shared_ptr<const Kernel> KernelTable::Find(CUfunction function) {
  {
    const absl::ReaderMutexLock lock(&mutex_);
    if (const auto it = by_handle_.find(function); it != by_handle_.end()) return it->second;
  }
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
  kernel->key = KeyOfKernel(kernel->name);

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

bool ScanArguments(const Kernel& kernel, const runtime::Launch& launch,
                   const AllocationTable& table, MentionList& mentions) {
  Scanner scanner(kernel, table, mentions);
  if (launch.parameters != nullptr) {
    for (std::size_t i = 0; i < kernel.parameters.size(); ++i) {
      const Kernel::Parameter& parameter = kernel.parameters[i];
      if (launch.parameters[i] != nullptr)
        scanner.Scan(launch.parameters[i], parameter.size, parameter.offset);
    }
    return kernel.layout_known;
  }
  const void* buffer = nullptr;
  std::size_t size = 0;
  for (void** item = launch.extra; item != nullptr && *item != CU_LAUNCH_PARAM_END; item += 2) {
    if (*item == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = item[1];
    if (*item == CU_LAUNCH_PARAM_BUFFER_SIZE && item[1] != nullptr)
      size = *static_cast<std::size_t*>(item[1]);
  }
  if (buffer != nullptr) scanner.Scan(buffer, size, 0);
  return true;
}

}  // namespace forefetch
