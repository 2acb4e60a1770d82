// What every handler receives ahead of the program's own arguments.
//
// A handler only decodes those arguments into one call of shim/runtime/runtime.h. Arguments that it
// cannot read, such as a null descriptor, go straight to the driver, which gives its own error.
#pragma once

#include <cuda.h>

#include <tuple>

#include "shim/runtime/runtime.h"

namespace forefetch::hooks {

struct Call {
  runtime::DriverCall driver;  // The driver's function, with the program's arguments.
  CUstream default_stream;     // What a null stream means to this entry point.
  runtime::Holder holder{};    // Of the addresses that the call lets escape.

  CUstream Resolve(CUstream stream) const { return stream == nullptr ? default_stream : stream; }
};

inline CUdeviceptr AddressOf(CUdeviceptr address) { return address; }
inline CUdeviceptr AddressOf(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

template <int kIndex>
auto ArgumentAt(auto... arguments) {
  return std::get<kIndex>(std::tuple(arguments...));
}

auto LastArgument(auto... arguments) { return ArgumentAt<sizeof...(arguments) - 1>(arguments...); }

}  // namespace forefetch::hooks
