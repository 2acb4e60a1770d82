// A thread that serves one direction of the link, with several transfers under way.
#pragma once

#include <thread>

#include "shim/engines/pinned/movers/mapper.h"

namespace forefetch::pinned {

class Mover {
 public:
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;
  virtual ~Mover() = default;

  // False if there is no stream or no thread to be had.
  [[nodiscard]] bool Start(CUcontext context, const char* name);
  // Finishes the transfers under way. Call it without the lock, before destruction.
  void Stop();
  const Stream& link() const { return stream_; }

 protected:
  enum class Outcome : std::uint8_t {
    kProgressed,
    kAwaitsGpu,
    kIdle,  // Until `SegmentTable::requested` is signalled.
  };

  Mover(SegmentTable& table, Tiers& tiers) : table(table), tiers(tiers), mapper(table, tiers) {}

  // These let go of the lock around slow calls.
  virtual Outcome Begin() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex) = 0;
  virtual Outcome Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex) = 0;
  // After an exception: gives up the transfers under way, each segment with its data.
  virtual void Abandon() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex) = 0;

  SegmentTable& table;
  Tiers& tiers;
  const Mapper mapper;

 private:
  void Run(CUcontext context);
  void Serve() ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex);

  Stream stream_;
  bool stopping_ ABSL_GUARDED_BY(table.mutex) = false;
  std::thread thread_;
};

}  // namespace forefetch::pinned
