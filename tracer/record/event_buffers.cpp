#include "tracer/record/event_buffers.h"

#include <iterator>
#include <utility>

#include "tracer/format/profile_format.h"
#include "tracer/support/lock.h"

namespace forefetch::tracer {

void EventBuffers::Add(const Event& event) {
  // A tensor's free keeps its place among the tensors, since the next may come from any thread.
  const bool defines =
      std::holds_alternative<Allocation>(event) || std::holds_alternative<KernelName>(event) ||
      std::holds_alternative<Tensor>(event) || std::holds_alternative<TensorFree>(event);
  Buffer& buffer = defines ? definitions_ : ThisThreadsBuffer();
  const Lock lock(&buffer.mutex);
  if (!open_) return;
  if (!EncodeEvent(event, buffer.filling.encoded)) {
    ++dropped_;
    return;
  }
  ++buffer.filling.events;
  if (buffer.filling.encoded.size() >= kChunkTargetBytes) Enqueue(buffer);
}

EventBuffers::Batch EventBuffers::Take() {
  for (Buffer& buffer : buffers_) {
    const Lock lock(&buffer.mutex);
    Enqueue(buffer);
  }
  // Definitions are held still until both queues are taken: no queued event is then ahead of one.
  const Lock definitions_lock(&definitions_.mutex);
  Enqueue(definitions_);
  const Lock lock(&queue_mutex_);
  Batch batch{std::exchange(queued_definitions_, {}), dropped_.exchange(0)};
  std::move(queued_events_.begin(), queued_events_.end(), std::back_inserter(batch.chunks));
  queued_events_.clear();
  queued_bytes_ = 0;
  return batch;
}

EventBuffers::Buffer& EventBuffers::ThisThreadsBuffer() {
  static std::atomic<std::size_t> threads{0};
  thread_local const std::size_t slot = threads++ % kThreads;
  return buffers_[slot];
}

void EventBuffers::Enqueue(Buffer& buffer) {
  if (buffer.filling.events == 0) return;
  Chunk chunk = std::exchange(buffer.filling, {});
  const bool defines = &buffer == &definitions_;
  const Lock lock(&queue_mutex_);
  // A lost definition makes many other events unreadable, so they get room of their own.
  if (queued_bytes_ + chunk.encoded.capacity() > (defines ? 2 * capacity_ : capacity_)) {
    dropped_ += chunk.events;
    return;
  }
  queued_bytes_ += chunk.encoded.capacity();
  (defines ? queued_definitions_ : queued_events_).push_back(std::move(chunk));
}

}  // namespace forefetch::tracer
