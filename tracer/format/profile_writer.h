// Writes a profile: a header, then checksummed chunks of events, only ever appended.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tracer/events/events.h"

namespace forefetch::tracer {

// Not thread-safe. A writer destroyed without Finish() leaves a readable, incomplete profile.
class ProfileWriter {
 public:
  // Creates or replaces `path`.
  static absl::StatusOr<std::unique_ptr<ProfileWriter>> Create(const std::string& path,
                                                               const Metadata& metadata);
  // Takes over `descriptor`, an empty file open for writing. `path` is for messages.
  static absl::StatusOr<std::unique_ptr<ProfileWriter>> Adopt(int descriptor, std::string path,
                                                              const Metadata& metadata);

  ProfileWriter(const ProfileWriter&) = delete;
  ProfileWriter& operator=(const ProfileWriter&) = delete;
  ~ProfileWriter();

  // Buffers an event. After a failed write events are dropped, and Finish() says why.
  void Add(const Event& event);
  // Writes `count` events that EncodeEvent() has already encoded, as one chunk.
  void AddChunk(std::string_view encoded, std::uint64_t count);
  // Writes the end mark and closes the file. Returns the first error that any write met.
  absl::Status Finish();

  const absl::Status& status() const { return status_; }
  std::uint64_t written() const { return written_; }

 private:
  ProfileWriter(int descriptor, std::string path);

  void FlushPending();
  void Write(std::string_view bytes);
  void WriteChunk(std::uint32_t type, std::string_view payload);

  int descriptor_;
  std::string path_;
  absl::Status status_;
  std::string pending_;
  std::uint64_t pending_count_ = 0;
  std::uint64_t written_ = 0;
};

}  // namespace forefetch::tracer
