// Streams hold their work back until something waits for it, so that a missing dependency shows as
// wrong bytes. Functions that wait may release the lock for a while: look handles up again after.
#pragma once

#include <vector>

#include "tests/simgpu/driver/state.h"

namespace simgpu {

// Queues `work` after `after` and whatever the legacy stream's rules add. A capturing stream takes
// only markers, and the result is null: see CaptureNode for the rest.
OperationPtr Submit(const StreamPtr& stream, Work work, std::vector<OperationPtr> after = {});

// Only queues it: no implicit dependency, no cost, and nothing runs.
OperationPtr Enqueue(const StreamPtr& stream, Work work, std::vector<OperationPtr> after);

// Runs what `targets` depend on, and moves the caller's clock to their end. Nulls are skipped.
void Wait(const std::vector<OperationPtr>& targets);

// Whether `target` is done. A caller that keeps asking is in effect waiting, and is treated so.
bool Poll(const OperationPtr& target);

// The last operation of each of the context's streams.
std::vector<OperationPtr> Tails(const Context& context);

// Runs the prefetches that wait for nothing else, so that the final counts include them.
void FinishPrefetches();

// The sequence number of the last operation submitted.
std::uint64_t LastSequence();

}  // namespace simgpu
