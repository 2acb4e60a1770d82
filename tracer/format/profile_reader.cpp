#include "tracer/format/profile_reader.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tracer/format/profile_format.h"

namespace forefetch::tracer {
namespace {

// Stands for a chunk that the file is too short to hold.
constexpr std::uint32_t kCutShort = 0;

void Note(const Event& event, ReadSummary& summary) {
  if (const auto* loss = std::get_if<Loss>(&event)) summary.dropped += loss->events;
  if (const auto* coverage = std::get_if<Coverage>(&event)) {
    summary.coverage.at(static_cast<std::size_t>(coverage->source)) = {
        coverage->recorded, std::string(coverage->reason)};
  }
}

bool VisitEvents(std::string_view payload, EventDecoder& decoder, ProfileReader::Visitor visit,
                 ReadSummary& summary) {
  Event event;
  while (!payload.empty()) {
    const EventDecoder::Result result = decoder.Next(payload, event);
    if (result == EventDecoder::Result::kMalformed) return false;
    ++summary.events;
    if (result == EventDecoder::Result::kUnknownKind) continue;
    Note(event, summary);
    visit(event);
  }
  return true;
}

}  // namespace

struct ProfileReader::Chunk {
  std::uint32_t type = kCutShort;
  std::string_view payload;  // In buffer_.
  std::uint64_t end = 0;
};

absl::StatusOr<std::unique_ptr<ProfileReader>> ProfileReader::Open(const std::string& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", path));
  std::unique_ptr<ProfileReader> reader(new ProfileReader(descriptor, path));
  if (absl::Status status = reader->ReadHead(); !status.ok()) return status;
  return reader;
}

ProfileReader::ProfileReader(int descriptor, std::string path)
    : descriptor_(descriptor), path_(std::move(path)) {}

ProfileReader::~ProfileReader() { close(descriptor_); }

absl::Status ProfileReader::ReadHead() {
  struct stat file{};
  if (fstat(descriptor_, &file) != 0 || !S_ISREG(file.st_mode)) {
    return absl::InvalidArgumentError(absl::StrCat(path_, " is not a regular file"));
  }
  size_ = static_cast<std::uint64_t>(file.st_size);
  if (size_ == 0) return absl::InvalidArgumentError(absl::StrCat(path_, " is empty"));

  if (absl::Status status = ReadAt(0, std::min(size_, kHeaderBytes)); !status.ok()) return status;
  if (!kProfileMagic.starts_with(std::string_view(buffer_).substr(0, kProfileMagic.size()))) {
    return absl::InvalidArgumentError(absl::StrCat(path_, " is not a forefetch profile"));
  }
  absl::Status cut_short =
      absl::DataLossError(absl::StrCat(path_, " is incomplete: it ends inside its header"));
  if (size_ < kHeaderBytes) return cut_short;
  version_ = WordAt(buffer_, kProfileMagic.size());
  if (version_ > kProfileVersion) {
    // Checked before the checksum, which a later version is free to move.
    return absl::UnimplementedError(absl::StrCat(path_, " is a version ", version_,
                                                 " profile; this forefetch reads up to version ",
                                                 kProfileVersion, ". Use a newer forefetch"));
  }
  if (version_ == 0 || !HeaderIsIntact(buffer_)) return Damaged(0, "bad header checksum");

  const absl::StatusOr<Chunk> chunk = ReadChunk(kHeaderBytes);
  if (!chunk.ok()) return chunk.status();
  if (chunk->type == kCutShort) return cut_short;
  if (chunk->type != kMetadataChunk || !DecodeMetadata(chunk->payload, metadata_)) {
    return Damaged(kHeaderBytes, "bad metadata");
  }
  first_event_offset_ = chunk->end;
  return absl::OkStatus();
}

absl::StatusOr<ReadSummary> ProfileReader::Read(Visitor visit, const Progress& progress) {
  ReadSummary summary;
  EventDecoder decoder(version_);
  for (std::uint64_t offset = first_event_offset_;;) {
    const absl::StatusOr<Chunk> chunk = ReadChunk(offset);
    if (!chunk.ok()) return chunk.status();
    if (chunk->type == kCutShort) {
      summary.warning = absl::StrCat(
          path_, " is incomplete: it has no end mark (the program was killed or is still running, ",
          "or the disk filled). Read ", summary.events, " events, up to the last whole chunk");
      return summary;
    }
    if (chunk->type == kEndChunk) {
      std::uint64_t events = 0;
      if (!DecodeEnd(chunk->payload, events) || events != summary.events) {
        return Damaged(offset, "the end mark counts a different number of events");
      }
      if (chunk->end != size_) return Damaged(chunk->end, "data after the end mark");
      summary.complete = true;
      return summary;
    }
    if (chunk->type == kEventChunk && !VisitEvents(chunk->payload, decoder, visit, summary)) {
      return Damaged(offset, "malformed event");
    }
    offset = chunk->end;
    if (progress) progress(offset, size_);
  }
}

absl::StatusOr<ProfileReader::Chunk> ProfileReader::ReadChunk(std::uint64_t offset) {
  if (size_ - offset < kHeaderBytes) return Chunk{};
  if (absl::Status status = ReadAt(offset, kHeaderBytes); !status.ok()) return status;
  const std::uint32_t type = WordAt(buffer_, 0);
  const std::uint32_t length = WordAt(buffer_, 4);
  const std::uint32_t checksum = WordAt(buffer_, 8);
  if (type == kCutShort || !HeaderIsIntact(buffer_)) return Damaged(offset, "bad chunk header");
  if (length > kMaxChunkBytes) return Damaged(offset, "a chunk claims more than the 4 MiB limit");

  const std::uint64_t payload = offset + kHeaderBytes;
  if (size_ - payload < length) return Chunk{};
  if (absl::Status status = ReadAt(payload, length); !status.ok()) return status;
  if (Crc32(buffer_) != checksum) return Damaged(offset, "bad chunk checksum");
  return Chunk{type, buffer_, payload + length};
}

absl::Status ProfileReader::ReadAt(std::uint64_t offset, std::size_t size) {
  buffer_.resize(size);
  for (std::size_t done = 0; done < size;) {
    const ssize_t count =
        pread(descriptor_, buffer_.data() + done, size - done, static_cast<off_t>(offset + done));
    if (count > 0) {
      done += static_cast<std::size_t>(count);
    } else if (count == 0) {
      return absl::DataLossError(absl::StrCat(path_, " shrank while it was being read"));
    } else if (errno != EINTR) {
      return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", path_));
    }
  }
  return absl::OkStatus();
}

absl::Status ProfileReader::Damaged(std::uint64_t offset, const char* what) const {
  return absl::DataLossError(absl::StrCat(path_, " is damaged at byte ", offset, ": ", what));
}

}  // namespace forefetch::tracer
