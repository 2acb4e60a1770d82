// A recording's file, which can wait to take its name until there is something to put in it.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "tracer/events/events.h"
#include "tracer/format/profile_writer.h"
#include "tracer/record/event_buffers.h"

namespace forefetch::tracer {

// Thread-safe, and reused from one recording to the next.
class ProfileFile {
 public:
  // Says what the next Claim() is to create.
  void Prepare(std::string path, Metadata metadata);
  // Between Prepare() and Claim(). One relaxed load.
  bool unclaimed() const { return unclaimed_.load(std::memory_order_relaxed); }
  // Takes a name (tracer/format/profile_path.h) and writes the header. Only the first call does
  // anything.
  absl::Status Claim();
  // Warns at the first failure, and discards events from then on.
  void Write(const EventBuffers::Batch& batch);
  // Closes the file, and returns how many events it holds besides notices of loss.
  absl::StatusOr<std::uint64_t> Finish();
  // Closes the file, if there is one, without its end mark.
  void Abandon();
  // The file's lock lasts as long as any process has it open.
  void CloseInChild();

  // The latest name taken, or "".
  std::string path() const;

 private:
  // Held while claiming, but never while writing events, which must not hold up the program.
  mutable absl::Mutex claim_mutex_;
  std::string wanted_ ABSL_GUARDED_BY(claim_mutex_);
  std::string path_ ABSL_GUARDED_BY(claim_mutex_);
  Metadata metadata_ ABSL_GUARDED_BY(claim_mutex_);
  std::atomic<bool> unclaimed_{false};
  std::atomic<int> descriptor_{-1};

  absl::Mutex writer_mutex_ ABSL_ACQUIRED_AFTER(claim_mutex_);
  absl::StatusOr<std::unique_ptr<ProfileWriter>> writer_ ABSL_GUARDED_BY(writer_mutex_);
  std::uint64_t loss_notices_ ABSL_GUARDED_BY(writer_mutex_) = 0;
};

}  // namespace forefetch::tracer
