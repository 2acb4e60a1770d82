// The bytes of a profile, shared by its writer and reader. See docs/profile-format.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tracer/events/events.h"

namespace forefetch::tracer {

inline constexpr std::string_view kProfileMagic{"\211FFPROF\n"};
inline constexpr std::uint32_t kProfileVersion = 3;

// Both headers are three little-endian words or their like, then the CRC-32 of those 12 bytes.
inline constexpr std::size_t kHeaderBytes = 16;
inline constexpr std::size_t kHeaderCheckedBytes = 12;

enum ChunkType : std::uint8_t { kMetadataChunk = 1, kEventChunk = 2, kEndChunk = 3 };

inline constexpr std::size_t kChunkTargetBytes = std::size_t{64} << 10;
inline constexpr std::size_t kMaxChunkBytes = std::size_t{4} << 20;
inline constexpr std::size_t kMaxTextBytes = std::size_t{64} << 10;  // Longer text is cut.
inline constexpr std::size_t kMaxListLength = std::size_t{64} << 10;
inline constexpr Processor kMaxDevices = 1024;

// zlib's CRC-32.
std::uint32_t Crc32(std::string_view bytes);

void AppendWord(std::string& out, std::uint32_t word);
std::uint32_t WordAt(std::string_view bytes, std::size_t offset);
// Appends the checksum that completes a header.
void SealHeader(std::string& header);
bool HeaderIsIntact(std::string_view header);

// Appends one event. Returns false, appending nothing, if it has over kMaxListLength uses.
bool EncodeEvent(const Event& event, std::string& out);
std::string EncodeMetadata(const Metadata& metadata);
std::string EncodeEnd(std::uint64_t events);

// These return false for bytes that no writer produces.
bool DecodeMetadata(std::string_view payload, Metadata& metadata);
bool DecodeEnd(std::string_view payload, std::uint64_t& events);

class EventDecoder {
 public:
  enum class Result : std::uint8_t { kEvent, kUnknownKind, kMalformed };

  explicit EventDecoder(std::uint32_t version = kProfileVersion) : version_(version) {}

  // Takes one event off the front of `bytes`. It borrows from them and from this decoder.
  Result Next(std::string_view& bytes, Event& event);

 private:
  std::uint32_t version_;
  std::vector<Use> uses_;
};

}  // namespace forefetch::tracer
