#include "base/streaming_advice.h"

#include "absl/strings/str_cat.h"
#include "base/counters.h"

namespace forefetch {
namespace {

// JAX's other allocators take a few huge blocks, or map their memory themselves.
constexpr const char* kJaxSettings =
    "XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async XLA_PYTHON_CLIENT_PREALLOCATE=false";

}  // namespace

void NoteOversizedDoNotStream() {
  AddNote(absl::StrCat(
      "an allocation or tensor of over a third of the GPU budget was placed, not streamed; if it "
      "is JAX's pool, ",
      kJaxSettings, " gives each array its own"));
}

void NoteOwnMappingsDoNotStream() {
  AddNote(absl::StrCat(
      "memory that the program maps itself was placed, not streamed; to let it stream, set "
      "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False with PyTorch, or ",
      kJaxSettings, " with JAX"));
}

}  // namespace forefetch
