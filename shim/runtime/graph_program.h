// What forefetch knows of one executable graph, and the leases that it has for it.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "shim/graphs/outline.h"
#include "shim/graphs/slices.h"
#include "shim/runtime/process.h"

namespace forefetch {

#define FOREFETCH_LOCKED ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_)

// Thread-safe. Each method that takes the driver's call follows it if it succeeds.
class GraphProgram {
 public:
  using DriverCall = runtime::DriverCall;

  explicit GraphProgram(Process& process);

  CUresult Instantiate(CUgraph graph, std::uint64_t flags, DriverCall call);
  CUresult Upload(DriverCall call);
  CUresult Update(CUgraphNode child, CUgraph graph, DriverCall call,
                  runtime::WithdrawRefusal withdraw_refusal);
  CUresult Change(CUgraphNode handle, const graphs::Parameters& parameters, DriverCall call);
  CUresult Enable(CUgraphNode handle, bool enabled, DriverCall call);
  // Nothing, with nothing done, for a launch that is only to be passed on.
  std::optional<CUresult> Launch(CUgraphExec executable, CUstream stream, DriverCall call);
  // The driver frees what a graph owns once its launches have ended, but does not know of those
  // that ran in pieces. False if one is still under way after a while.
  bool AwaitPieces();

  CUcontext context() const { return context_; }

 private:
  // The driver may tie a copy or a memset to the memory that was behind its ends at the time.
  struct Binding {
    std::weak_ptr<Device> owner;
    Span span;
    std::uint64_t remappings;
  };
  // What one node has.
  struct Holdings {
    Lease lease;
    absl::InlinedVector<Binding, 2> bindings{};
    bool far = false;  // An end was in host memory.
  };
  using AllHoldings = absl::flat_hash_map<CUgraphNode, Holdings>;

  graphs::Reader MakeReader() const;
  // Until `for_call` ends, the driver finds the ends of a copy or a memset mapped.
  CUresult Hold(const graphs::Step& step, Holdings& holdings, Lease& for_call) FOREFETCH_LOCKED;
  CUresult HoldAll(graphs::Outline& outline, AllHoldings& all, Lease& for_call) FOREFETCH_LOCKED;
  // From now on it runs whole, and all that it names stays mapped.
  void Surrender(const graphs::Obstacle& obstacle) FOREFETCH_LOCKED;
  // For a change that cannot be followed.
  CUresult PassOn(DriverCall call) FOREFETCH_LOCKED;
  // After any change to the nodes.
  void ForgetDerived() FOREFETCH_LOCKED;
  bool Outdated() FOREFETCH_LOCKED;
  // The driver refuses to change a copy or a memset whose ends have been remapped, or would move
  // between the card and the host. If forefetch is the cause, the graph runs in pieces instead.
  bool MayBeRefused(bool far) FOREFETCH_LOCKED;
  bool AwaitPiecesLocked() FOREFETCH_LOCKED;

  // Launching: graph_launch.cpp. The first three take a stream of the graph's own context, which is
  // current.
  CUresult Run(CUstream stream, DriverCall call) FOREFETCH_LOCKED;
  CUresult Walk(CUstream stream, DriverCall call) FOREFETCH_LOCKED;
  // The driver orders the launches of one executable, on whichever streams.
  CUresult FollowLatest(CUstream stream) FOREFETCH_LOCKED;
  // For a stream of another context, it runs on one of forefetch's own, between events.
  CUresult RunFor(CUstream stream, CUgraphExec executable) FOREFETCH_LOCKED;

  Process& process_;
  CUcontext context_;

  absl::Mutex mutex_;
  graphs::Outline outline_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<CUgraphNode, graphs::Node*> nodes_ ABSL_GUARDED_BY(mutex_);
  // Those that do something, in order. Empty until a launch needs them.
  std::vector<const graphs::Step*> steps_ ABSL_GUARDED_BY(mutex_);
  AllHoldings holdings_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::vector<Binding>> bindings_ ABSL_GUARDED_BY(mutex_);  // All of them, once each.
  graphs::Slices slices_ ABSL_GUARDED_BY(mutex_);

  std::optional<graphs::Obstacle> obstacle_ ABSL_GUARDED_BY(mutex_);
  Lease on_everything_ ABSL_GUARDED_BY(mutex_);
  bool outdated_ ABSL_GUARDED_BY(mutex_) = false;  // The driver's executable must not run again.
  bool diverged_ ABSL_GUARDED_BY(mutex_) = false;  // It also lacks a change, so it cannot.
  // Of what the graphs of such changes own, by the child node that was changed.
  absl::flat_hash_map<CUgraphNode, std::shared_ptr<void>> owners_ ABSL_GUARDED_BY(mutex_);
  CUresult failure_ ABSL_GUARDED_BY(mutex_) = CUDA_SUCCESS;  // Of every launch.
  std::shared_ptr<void> launchable_from_device_ ABSL_GUARDED_BY(mutex_);
  std::optional<Stream> own_stream_ ABSL_GUARDED_BY(mutex_);
  bool explained_ ABSL_GUARDED_BY(mutex_) = false;
  Event end_ ABSL_GUARDED_BY(mutex_);  // Of the latest launch.
  bool ran_in_pieces_ ABSL_GUARDED_BY(mutex_) = false;
};

#undef FOREFETCH_LOCKED

}  // namespace forefetch
