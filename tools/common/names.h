// The words that reports and exports use for what a profile holds.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "tracer/events/events.h"

namespace forefetch {

// Text from a profile as valid UTF-8 of at most `limit` bytes, with "..." where it was cut.
std::string CleanText(std::string_view text, std::size_t limit);

// With control characters replaced, so that a terminal shows them and does not obey them.
std::string Printable(std::string_view text);

// Demangled, without the return type, the parameters and the commonest namespaces.
std::string ReadableKernelName(std::string_view name);

// For formatting a figure computed from a profile, which may be anything.
std::uint64_t Saturated(double value);

// "12.3 ms", and "1,234,567".
std::string FormatDuration(std::uint64_t nanoseconds);
std::string FormatCount(std::uint64_t count);
std::string FormatAddress(std::uint64_t address);

const char* NameOf(tracer::Access access);
const char* NameOf(tracer::LaunchKind kind);
const char* NameOf(tracer::MigrationCause cause);
const char* NameOf(tracer::MoveCause cause);
const char* NameOf(tracer::NcclOperation operation);
const char* NameOf(tracer::RemoteMapCause cause);
const char* NameOf(tracer::Source source);

}  // namespace forefetch
