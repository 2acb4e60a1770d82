// The state that the pinned engine's parts share: the blocks, their memory and the queues of moves.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "prefetch/model/engine_traits.h"
#include "shim/engines/pinned/block.h"

namespace forefetch::pinned {

// How long a launch waits for a GPU that makes no progress before it settles for host memory. A
// kernel may be waiting for that very launch.
inline constexpr absl::Duration kPatience = absl::Seconds(5);

// Everything from `blocks` on is guarded by `mutex`, and every method needs it held.
struct Residency {
  Residency(const EngineSetup& engine_setup, HostLedger& ledger);

  Block* Find(UnitId unit) const;
  void SetState(Block& block, State state);
  // Takes the block out of streaming and of plans for good. Drains may still move it.
  void KeepMapped(Block& block);
  // Ends one of `holds`, and wakes whoever it kept waiting.
  void ReleaseHold();

  // Whether no kernel yet to be launched can be expected to follow a pointer into the block.
  bool PastGrace(const Block& block) const;
  // The unused block with device memory that is needed last, among those that `eligible` accepts.
  Block* Victim(absl::FunctionRef<bool(const Block&)> eligible, bool prefer_large) const;

  void RequestEviction(Block& block);
  void CancelEviction(Block& block);
  // Hands the evictor the blocks whose grace is over. Records events in the program's streams.
  void FenceEvictions();
  void RequestFetch(Block& block, Tick due);
  void CancelFetch(Block& block);
  void CancelRequests();
  // Whether the fetcher has work that needs no further eviction.
  bool FetchCanProgress() const;

  // Maps an away block's host copy in its place. Lets go of the lock meanwhile.
  CUresult MapFar(Block& block);
  // Gives up the host copy of a block that is on the card.
  void DropCopy(Block& block);
  // Host memory like `chunks`, if need be at the expense of resident blocks' copies. Lets go of the
  // lock meanwhile.
  std::optional<Backing> TakeHost(std::span<const Bytes> sizes);
  void NoteTransfer(Bytes bytes, const Event& start, const Event& end);

  bool may_stream() const { return streaming && !capturing && holds == 0; }

  const EngineSetup setup;
  ChunkStore device_store;
  ChunkStore host_store;
  std::atomic<bool> any_stays_mapped = false;

  mutable absl::Mutex mutex;
  absl::CondVar moved;      // A block has changed state.
  absl::CondVar requested;  // The streamer may have work.

  absl::flat_hash_map<UnitId, std::unique_ptr<Block>> blocks;
  std::vector<CUdevice> accessors;  // This device and its peers.
  Lanes lanes;
  Tick now = 0;

  bool streaming = false;  // A plan applies, and a drain has covered all launches before it.
  bool capturing = false;
  int holds = 0;  // Drains and rearrangements, during which the streamer starts nothing.

  std::vector<Block*> in_grace;
  std::deque<Block*> fenced;
  absl::btree_set<std::pair<Tick, Block*>> fetches;
  int in_flight = 0;  // Blocks that the streamer is moving.
  int arriving = 0;   // Of those, the ones on their way in.
  Bytes leaving = 0;  // The bytes of the others.
  std::uint64_t moves_done = 0;

  Costs costs = kPinnedTraits.costs;
  bool link_measured = false;
};

}  // namespace forefetch::pinned
