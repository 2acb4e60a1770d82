#include "tools/common/names.h"

#include <algorithm>
#include <array>
#include <bit>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "tools/common/demangle.h"

namespace forefetch {
namespace {

constexpr std::size_t kMaxKernelName = 512;

// The length of the well-formed UTF-8 character that `text` starts with, or 0.
std::size_t CharacterLength(std::string_view text) {
  const auto lead = static_cast<std::uint8_t>(text.front());
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length == 0) return lead == 0 ? 0 : 1;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  std::uint32_t code = lead & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = (code << 6) | (next & 0x3f);
  }
  constexpr std::array<std::uint32_t, 5> kSmallest{0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code >= kSmallest.at(length) && code <= 0x10ffff && !surrogate ? length : 0;
}

void DropParameters(std::string& name) {
  if (!name.ends_with(')')) return;
  int depth = 0;
  for (std::size_t i = name.size() - 1; i > 0; --i) {
    if (name[i] == ')') ++depth;
    if (name[i] == '(' && --depth == 0) return name.resize(i);
  }
}

template <typename Enum, typename... Names>
const char* Pick(Enum value, Names... names) {
  return std::array{names...}.at(static_cast<std::size_t>(value));
}

}  // namespace

std::string CleanText(std::string_view text, std::size_t limit) {
  constexpr std::string_view kCut = "...";
  const std::size_t room = text.size() <= limit ? limit : limit - std::min(limit, kCut.size());
  std::string clean;
  while (!text.empty()) {
    const std::size_t length = CharacterLength(text);
    const std::string_view character = length == 0 ? "?" : text.substr(0, length);
    if (clean.size() + character.size() > room) return clean.append(kCut);
    clean += character;
    text.remove_prefix(character.size());
  }
  return clean;
}

std::string Printable(std::string_view text) {
  std::string shown = CleanText(text, text.size());
  for (std::size_t i = 0; i < shown.size(); ++i) {
    const auto byte = static_cast<std::uint8_t>(shown[i]);
    if (byte < 0x20 || byte == 0x7f) shown[i] = '?';
    if (byte == 0xc2 && static_cast<std::uint8_t>(shown[i + 1]) < 0xa0) shown.replace(i, 2, "?");
  }
  return shown;
}

std::string ReadableKernelName(std::string_view name) {
  std::string readable = name.starts_with("_Z") ? Demangle(std::string(name)) : "";
  if (readable.empty()) return CleanText(name, kMaxKernelName);
  DropParameters(readable);
  if (readable.starts_with("void ")) readable.erase(0, readable.find(' ') + 1);
  absl::StrReplaceAll(
      {{"(anonymous namespace)::", ""}, {"at::native::", ""}, {"c10::", ""}, {"std::", ""}},
      &readable);
  return CleanText(readable, kMaxKernelName);
}

std::uint64_t Saturated(double value) {
  return value > 0 ? static_cast<std::uint64_t>(std::min(value, 1e19)) : 0;
}

std::string FormatDuration(std::uint64_t nanoseconds) {
  auto value = static_cast<double>(nanoseconds);
  for (const char* unit : {"ns", "us", "ms"}) {
    if (value < 999.5) return absl::StrFormat("%.3g %s", value, unit);
    value /= 1000;
  }
  return value < 999.5 ? absl::StrFormat("%.3g s", value) : absl::StrFormat("%.0f s", value);
}

std::string FormatCount(std::uint64_t count) {
  std::string digits = absl::StrCat(count);
  for (std::size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, 1, ',');
  return digits;
}

std::string FormatAddress(std::uint64_t address) { return absl::StrCat("0x", absl::Hex(address)); }

const char* NameOf(tracer::Access access) {
  return Pick(access, "unknown", "read", "write", "atomic", "prefetch");
}

const char* NameOf(tracer::LaunchKind kind) {
  return Pick(kind, "kernel", "copy", "memset", "graph");
}

const char* NameOf(tracer::MigrationCause cause) {
  return Pick(cause, "unknown", "prefetch", "fault", "driver_prefetch", "eviction",
              "access_counters");
}

const char* NameOf(tracer::MoveCause cause) { return Pick(cause, "plan", "miss", "placement"); }

const char* NameOf(tracer::NcclOperation operation) {
  return Pick(operation, "all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter",
              "send", "receive", "all_to_all", "gather", "scatter");
}

const char* NameOf(tracer::RemoteMapCause cause) {
  return Pick(cause, "unknown", "coherence", "thrashing", "policy", "out_of_memory", "eviction");
}

const char* NameOf(tracer::Source source) {
  return Pick(source, "launches", "gpu_times", "faults", "moves", "nccl");
}

}  // namespace forefetch
