// Objects of the program's that graphs keep alive.
#include "tests/simgpu/driver/entry.h"
#include "tests/simgpu/driver/graph.h"

namespace simgpu {
namespace {

// The program's references to each.
std::multimap<CUuserObject, std::shared_ptr<void>>& UserReferences() {
  static auto* const kReferences = new std::multimap<CUuserObject, std::shared_ptr<void>>;
  return *kReferences;
}

CUresult UserObjectCreate(CUuserObject* object, void* data, CUhostFn destroy, unsigned count,
                          unsigned flags) {
  Require(object != nullptr && destroy != nullptr && count > 0 &&
          flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  const std::shared_ptr<void*> shared(new void*(data), [destroy](void** held) {
    ThisThread().destructors.emplace_back(destroy, *held);
    delete held;
  });
  *object = reinterpret_cast<CUuserObject>(shared.get());
  for (; count > 0; --count) UserReferences().emplace(*object, shared);
  return CUDA_SUCCESS;
}

CUresult UserObjectRelease(CUuserObject object, unsigned count) {
  auto& references = UserReferences();
  Require(count > 0 && references.count(object) >= count);
  for (; count > 0; --count) references.erase(references.find(object));
  return CUDA_SUCCESS;
}

CUresult GraphRetainUserObject(CUgraph handle, CUuserObject object, unsigned count,
                               unsigned flags) {
  const auto& references = UserReferences();
  Require(count > 0 && flags <= CU_GRAPH_USER_OBJECT_MOVE && references.contains(object));
  GetGraph(handle).user_objects.push_back(references.find(object)->second);
  return flags == CU_GRAPH_USER_OBJECT_MOVE ? UserObjectRelease(object, count) : CUDA_SUCCESS;
}

}  // namespace

SIMGPU_EXPORT(cuUserObjectCreate, , 11030, kInit, UserObjectCreate, 5)
SIMGPU_EXPORT(cuUserObjectRelease, , 11030, kInit, UserObjectRelease, 2)
SIMGPU_EXPORT(cuGraphRetainUserObject, , 11030, kInit, GraphRetainUserObject, 4)

}  // namespace simgpu
