// Kernels for simgpu. A kernel is a host function that runs once for the whole grid and says which
// memory it touches:
//
//   void Scale(simgpu::Gpu& gpu, float* data, std::size_t count, float factor) {
//     for (float& value : gpu.Write(data, count)) value *= factor;
//   }
//
// It runs under the driver's lock, so it may neither call CUDA nor wait for another thread.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <tuple>
#include <utility>

namespace simgpu {

enum class Access : std::uint8_t { kRead, kWrite };

using Dimensions = std::array<unsigned, 3>;

struct Geometry {
  Dimensions grid;
  Dimensions cluster;  // Ones, unless the launch or its node has the attribute.
};

// A running kernel's view of the device. Naming memory that the device cannot reach throws out of
// the kernel and leaves CUDA_ERROR_ILLEGAL_ADDRESS on its context.
class Gpu {
 public:
  // Each declares an access and makes the pointer safe to follow. Writing includes reading.
  template <typename T>
  std::span<const T> Read(const T* data, std::size_t count) {
    Expose(data, count * sizeof(T), Access::kRead);
    return {data, count};
  }
  template <typename T>
  std::span<T> Write(T* data, std::size_t count) {
    Expose(data, count * sizeof(T), Access::kWrite);
    return {data, count};
  }

  // Declares an access and calls `visit(std::span<T>)` on each mapping's share of it, in order.
  // Much cheaper than Read and Write for large ranges that are remapped often.
  template <typename T, typename Visit>
  void Scan(T* data, std::size_t count, Visit visit) {
    VisitPieces(
        data, count * sizeof(T), std::is_const_v<T> ? Access::kRead : Access::kWrite,
        [](void* state, void* piece, std::size_t bytes) {
          (*static_cast<Visit*>(state))(std::span<T>(static_cast<T*>(piece), bytes / sizeof(T)));
        },
        &visit);
  }

  // Declares an access without making it.
  virtual void Declare(const void* data, std::size_t bytes, Access access) = 0;
  // Each byte declared from here on crosses the link `factor` times if it is on the host.
  virtual void SetRereads(double factor) = 0;
  // The kernel's time with everything resident. By default, that of moving its bytes once.
  virtual void SetDuration(std::int64_t nanoseconds) = 0;

  Geometry geometry() const { return LaunchGeometry(); }
  // As cudaGraphSetConditional.
  void SetConditional(std::uint64_t handle, unsigned value) { StoreCondition(handle, value); }

 protected:
  using PieceVisitor = void (*)(void* state, void* piece, std::size_t bytes);
  ~Gpu() = default;
  virtual void Expose(const void* data, std::size_t bytes, Access access) = 0;
  virtual void VisitPieces(const void* data, std::size_t bytes, Access access, PieceVisitor visit,
                           void* state) = 0;
  virtual Geometry LaunchGeometry() const = 0;
  virtual void StoreCondition(std::uint64_t handle, unsigned value) = 0;
};

struct Parameter {
  std::size_t offset;
  std::size_t size;
};

struct Kernel {
  const char* name;
  void (*run)(Gpu& gpu, const std::byte* arguments);
  std::span<const Parameter> parameters;
  bool as_function = false;  // The runtime launches it by a CUfunction, not a CUkernel.
};

// Where each argument lies in a kernel's argument buffer.
template <typename... Arguments>
constexpr std::array<Parameter, sizeof...(Arguments)> LayOut() {
  [[maybe_unused]] std::size_t end = 0;
  [[maybe_unused]] const auto place = [&end](std::size_t size, std::size_t alignment) {
    const std::size_t offset = (end + alignment - 1) / alignment * alignment;
    end = offset + size;
    return Parameter{offset, size};
  };
  // NOLINTNEXTLINE(bugprone-sizeof-expression): handles are pointers to structs.
  return {place(sizeof(Arguments), alignof(Arguments))...};
}

template <auto Function>
struct KernelTraits;

template <typename... Arguments, void (*Function)(Gpu&, Arguments...)>
struct KernelTraits<Function> {
  using Tuple = std::tuple<Arguments...>;
  static constexpr auto kParameters = LayOut<Arguments...>();

  static void Run(Gpu& gpu, [[maybe_unused]] const std::byte* buffer) {
    std::apply(
        [&](auto... values) {
          [[maybe_unused]] const Parameter* next = kParameters.data();
          ((std::memcpy(static_cast<void*>(&values), buffer + next->offset, next->size), ++next),
           ...);
          Function(gpu, values...);
        },
        Tuple{});
  }
};

template <auto Function>
constexpr Kernel Describe(const char* name) {
  return {name, &KernelTraits<Function>::Run, KernelTraits<Function>::kParameters};
}

}  // namespace simgpu

// What the stand-in driver exports beyond CUDA. cuGetProcAddress knows these names too.
extern "C" {
// Copies `kernel`. From then on every module and library resolves its name.
int simgpuRegisterKernel(const simgpu::Kernel* kernel);
// Reads one of the counts that SIMGPU_STATS reports.
int simgpuGetCounter(const char* name, std::uint64_t* value);
// Declares that the CPU touches managed memory, which the driver cannot see by itself.
int simgpuHostAccess(const void* data, std::size_t bytes, simgpu::Access access);
}
