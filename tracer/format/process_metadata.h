// What a profile says of the process that wrote it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tracer/events/events.h"

namespace forefetch::tracer {

std::string HostName();

// Fills in the program, its first arguments, the host, the pid and the rank.
Metadata DescribeProcess();

// Every visible device, by ordinal. The driver must be initialised.
std::vector<Device> DescribeDevices();

// `word` as a shell would need it typed.
std::string ShellQuote(std::string_view word);

}  // namespace forefetch::tracer
