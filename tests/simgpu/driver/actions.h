// What a graph's node does. Each Make* checks its parameters and copies all that they point to.
#pragma once

#include <array>
#include <map>
#include <variant>
#include <vector>

#include "tests/simgpu/driver/state.h"

namespace simgpu {

struct Code;
struct Graph;

// A kernel's arguments, in both of the forms that a launch takes them.
struct ArgumentBuffer {
  std::vector<std::byte> bytes;
  std::size_t size = 0;
  std::vector<void*> parameters;  // Empty if they were given in `extra`.
  std::vector<void*> extra;
};

struct KernelAction {
  CUfunction handle = nullptr;  // Or a CUkernel.
  const Code* code = nullptr;
  Context* context = nullptr;
  std::array<unsigned, 6> shape{};  // The grid, then the block.
  unsigned shared_bytes = 0;
  std::shared_ptr<ArgumentBuffer> arguments;
  std::map<int, CUlaunchAttributeValue> attributes;

  // Zeros if it was never set.
  CUlaunchAttributeValue Attribute(int id) const {
    const auto found = attributes.find(id);
    return found == attributes.end() ? CUlaunchAttributeValue{} : found->second;
  }
};

// Where the operands of a copy or memset lay when it was made.
struct Binding {
  std::vector<int> locations;
  std::map<CUdeviceptr, std::uint64_t> mappings;  // The Region::id at each base.

  // Whether SIMGPU_EARLY_BINDING is on and one of the mappings has gone since.
  bool Stale() const;
};

struct CopyAction {
  CUDA_MEMCPY3D parameters{};
  Context* context = nullptr;
  Binding binding;
  Work work;
};

struct MemsetAction {
  CUDA_MEMSET_NODE_PARAMS parameters{};
  Context* context = nullptr;
  Binding binding;
  Work work;
};

struct HostAction {
  CUhostFn function = nullptr;
  void* data = nullptr;
};

struct EmptyAction {};

struct ChildAction {
  std::shared_ptr<Graph> graph;
};

struct RecordAction {
  std::shared_ptr<Event> event;
};

struct WaitAction {
  std::shared_ptr<Event> event;
};

// A graph's allocation is backed from the making of its node.
struct AllocAction {
  CUDA_MEM_ALLOC_NODE_PARAMS parameters{};
};

struct FreeAction {
  CUdeviceptr address = 0;
  std::shared_ptr<void> backing;  // Frees it once no graph, executable or launch is left to use it.
};

// Stream memory operations. Only writes are simulated.
struct WritesAction {
  Context* context = nullptr;
  std::vector<CUstreamBatchMemOpParams> writes;
};

struct ConditionalAction {
  CUgraphConditionalHandle handle = 0;
  bool loops = false;
  std::shared_ptr<Graph> body;
};

using Action = std::variant<EmptyAction, KernelAction, CopyAction, MemsetAction, HostAction,
                            ChildAction, RecordAction, WaitAction, AllocAction, FreeAction,
                            WritesAction, ConditionalAction>;

// A CUkernel runs in `context`, and a CUfunction in its own.
KernelAction MakeKernel(CUfunction handle, Context& context, std::array<unsigned, 6> shape,
                        unsigned shared_bytes, void** parameters, void** extra);
// Whether a kernel node can have this CUlaunchAttributeID.
bool IsNodeAttribute(int id);
void SetAttribute(KernelAction& kernel, int id, const CUlaunchAttributeValue& value);
Work KernelWork(KernelAction kernel);
Work HostWork(HostAction host);

// These two throw CUDA_ERROR_INVALID_VALUE unless their device operands are mapped.
CopyAction MakeCopy(const CUDA_MEMCPY3D& parameters, Context& context);
MemsetAction MakeMemset(const CUDA_MEMSET_NODE_PARAMS& parameters, Context& context);

// Fills in `parameters.dptr`.
AllocAction MakeAlloc(CUDA_MEM_ALLOC_NODE_PARAMS& parameters, Context& context);
FreeAction MakeFree(CUdeviceptr address);

}  // namespace simgpu
