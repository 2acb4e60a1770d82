// Demangles C++ names that come from a file.
#pragma once

#include <string>

namespace forefetch {

// Empty on failure. Back-references let a short name stand for terabytes, so a child process does
// the work, with a limit on its CPU time. It forks, and is for a process with one thread.
std::string Demangle(const std::string& name);

}  // namespace forefetch
