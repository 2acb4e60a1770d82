// Reads a profile as a stream of events, holding one chunk at a time.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tracer/events/events.h"

namespace forefetch::tracer {

struct SourceCoverage {
  bool recorded = false;
  std::string reason;
};

// What is known only once a whole profile has been read.
struct ReadSummary {
  bool complete = false;  // False when the end mark is missing; `warning` then says so.
  std::string warning;
  std::uint64_t events = 0;
  std::uint64_t dropped = 0;
  std::array<SourceCoverage, kSourceCount> coverage;

  const SourceCoverage& Of(Source source) const {
    return coverage.at(static_cast<std::size_t>(source));
  }
};

// Errors name the file. Codes: kNotFound and the like from the system, kInvalidArgument for a
// foreign file, kUnimplemented for a newer version, kDataLoss for damage.
class ProfileReader {
 public:
  using Visitor = absl::FunctionRef<void(const Event&)>;
  using Progress = std::function<void(std::uint64_t bytes_read, std::uint64_t bytes_in_all)>;

  static absl::StatusOr<std::unique_ptr<ProfileReader>> Open(const std::string& path);

  ProfileReader(const ProfileReader&) = delete;
  ProfileReader& operator=(const ProfileReader&) = delete;
  ~ProfileReader();

  const Metadata& metadata() const { return metadata_; }
  std::uint32_t version() const { return version_; }
  const std::string& path() const { return path_; }

  // Visits every event from the start; each call is another pass over the same bytes. A file cut
  // short is read up to its last whole chunk.
  //
  // An Allocation, a Tensor or a KernelName comes before every event that names it, and Tensor and
  // TensorFree events are in the order recorded. Otherwise events are in order only within the
  // thread that recorded them, so sort launches by index. Ids are whatever the file says: look them
  // up, and never index or size anything by them.
  absl::StatusOr<ReadSummary> Read(Visitor visit, const Progress& progress = {});

 private:
  struct Chunk;

  ProfileReader(int descriptor, std::string path);

  absl::Status ReadHead();
  absl::StatusOr<Chunk> ReadChunk(std::uint64_t offset);
  absl::Status ReadAt(std::uint64_t offset, std::size_t size);
  absl::Status Damaged(std::uint64_t offset, const char* what) const;

  int descriptor_;
  std::string path_;
  std::uint32_t version_ = 0;
  std::uint64_t size_ = 0;
  std::uint64_t first_event_offset_ = 0;
  Metadata metadata_;
  std::string buffer_;
};

}  // namespace forefetch::tracer
