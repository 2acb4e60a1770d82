#include "shim/graphs/step.h"

#include <algorithm>

#include "base/driver.h"

namespace forefetch::graphs {
namespace {

struct Issuer {
  CUresult operator()(std::monostate /*nothing*/) const { return CUDA_SUCCESS; }

  CUresult operator()(const CUDA_KERNEL_NODE_PARAMS_v2& kernel) const {
    const CUlaunchConfig config{kernel.gridDimX,
                                kernel.gridDimY,
                                kernel.gridDimZ,
                                kernel.blockDimX,
                                kernel.blockDimY,
                                kernel.blockDimZ,
                                kernel.sharedMemBytes,
                                stream,
                                const_cast<CUlaunchAttribute*>(attributes.data()),
                                static_cast<unsigned>(attributes.size())};
    CUfunction function = ToLaunch(kernel, stream).function;
    const auto launch = [&] {
      return Cuda().LaunchKernelEx(&config, function, kernel.kernelParams, kernel.extra);
    };
    const CUresult result = launch();
    // The program may since have lowered the function's limit, which does not bind a node.
    const bool raised =
        result == CUDA_ERROR_INVALID_VALUE && kernel.sharedMemBytes > 0 &&
        Cuda().FuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                static_cast<int>(kernel.sharedMemBytes)) == CUDA_SUCCESS;
    return raised ? launch() : result;
  }

  CUresult operator()(const CUDA_MEMCPY3D& copy) const {
    const Transfer transfer = ToTransfer(copy);
    // A row may be longer than any pitch is allowed to be.
    if (copy.Height != 1 || copy.Depth != 1 || transfer.destination.address == 0 ||
        transfer.source.address == 0) {
      return Cuda().Memcpy3DAsync(&copy, stream);
    }
    return Cuda().MemcpyAsync(transfer.destination.address, transfer.source.address,
                              copy.WidthInBytes, stream);
  }

  CUresult operator()(const CUDA_MEMSET_NODE_PARAMS& fill) const {
    const auto with = [&](auto row, auto rows, auto value) {
      return fill.height == 1 ? row(fill.dst, value, fill.width, stream)
                              : rows(fill.dst, fill.pitch, value, fill.width, fill.height, stream);
    };
    if (fill.elementSize == 1) {
      return with(Cuda().MemsetD8Async, Cuda().MemsetD2D8Async,
                  static_cast<std::uint8_t>(fill.value));
    }
    if (fill.elementSize == 2) {
      return with(Cuda().MemsetD16Async, Cuda().MemsetD2D16Async,
                  static_cast<std::uint16_t>(fill.value));
    }
    return with(Cuda().MemsetD32Async, Cuda().MemsetD2D32Async, fill.value);
  }

  CUresult operator()(const CUDA_HOST_NODE_PARAMS& host) const {
    return Cuda().LaunchHostFunc(stream, host.fn, host.userData);
  }
  CUresult operator()(Record record) const { return Cuda().EventRecord(record.event, stream); }
  CUresult operator()(Wait wait) const { return Cuda().StreamWaitEvent(stream, wait.event, 0); }

  CUstream stream;
  std::span<const CUlaunchAttribute> attributes;
};

}  // namespace

Launch ToLaunch(const CUDA_KERNEL_NODE_PARAMS_v2& kernel, CUstream stream) {
  return {kernel.func != nullptr ? kernel.func : reinterpret_cast<CUfunction>(kernel.kern),
          stream,
          kernel.kernelParams,
          kernel.extra,
          std::uint64_t{kernel.gridDimX} * kernel.gridDimY * kernel.gridDimZ,
          std::uint64_t{kernel.blockDimX} * kernel.blockDimY * kernel.blockDimZ};
}

std::optional<Transfer> TransferOf(const Parameters& parameters) {
  if (const auto* copy = std::get_if<CUDA_MEMCPY3D>(&parameters)) return ToTransfer(*copy);
  if (const auto* fill = std::get_if<CUDA_MEMSET_NODE_PARAMS>(&parameters))
    return ToTransfer(*fill);
  return std::nullopt;
}

Step::Step(const Parameters& parameters, const Kernel* kernel) : parameters_(parameters) {
  auto* own = std::get_if<CUDA_KERNEL_NODE_PARAMS_v2>(&parameters_);
  if (own == nullptr) return;
  arguments_ = std::make_unique<Arguments>();
  auto& [bytes, size, pointers] = *arguments_;
  whole_ = ToLaunch(*own, nullptr)
               .ForEachArgument(*kernel, [&](std::span<const char> argument, std::size_t offset) {
                 std::vector<char>& all = arguments_->bytes;
                 all.resize(std::max(all.size(), offset + argument.size()));
                 std::ranges::copy(argument, all.data() + offset);
                 return true;
               });
  size = bytes.size();
  if (own->kernelParams != nullptr) {
    for (const Kernel::Parameter& parameter : kernel->parameters)
      pointers.push_back(parameter.offset < size ? &bytes[parameter.offset] : nullptr);
    own->kernelParams = pointers.data();
    own->extra = nullptr;
  } else if (own->extra != nullptr) {
    pointers = {CU_LAUNCH_PARAM_BUFFER_POINTER, bytes.data(), CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                CU_LAUNCH_PARAM_END};
    own->extra = pointers.data();
  }
}

CUresult Step::Issue(CUstream stream) const {
  return std::visit(Issuer{stream, attributes}, parameters_);
}

}  // namespace forefetch::graphs
