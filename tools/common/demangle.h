// Demangles C++ names that come from a file.
#pragma once

#include <string>

namespace forefetch {

// Empty on failure. Back-references let a short name stand for terabytes, so both the result and
// the time spent are limited. It uses SIGVTALRM, and is for a process with one thread.
std::string Demangle(const std::string& name);

}  // namespace forefetch
