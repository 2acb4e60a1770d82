#pragma once

namespace simgpu {

// A wait takes no real time, so a background thread that a GPU would have left plenty of time
// would find that virtual time has leapt past it. This releases the lock until every thread that
// launches no kernels is asleep, or for SIMGPU_SETTLE_MS. It makes figures independent of load.
void LetBackgroundThreadsSettle();

// The converse. A background thread that has pinned memory is far ahead in virtual time, and its
// memory would reach the others from the future. This releases the lock until they have caught up
// with its clock, or have nothing to do.
void LetOtherThreadsCatchUp();

}  // namespace simgpu
