#include "base/streaming_advice.h"

#include <atomic>

#include "base/counters.h"

namespace forefetch {
namespace {

constexpr const char* kOversized =
    "an allocation or tensor of over a third of the GPU budget was placed, not streamed";

constinit std::atomic<bool> oversized_noted = false;

}  // namespace

void NoteOversizedDoNotStream() {
  if (!oversized_noted.exchange(true)) AddNote(kOversized);
}

void WithdrawOversizedNote() {
  RemoveNote(kOversized);
  oversized_noted = false;
}

void NoteOwnMappingsDoNotStream() {
  AddNote(
      "memory that the program maps itself was placed, not streamed: PyTorch does that with "
      "expandable segments, and JAX with several GPUs or an allocator other than its default");
}

}  // namespace forefetch
