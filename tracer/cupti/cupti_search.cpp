#include "tracer/cupti/cupti_search.h"

#include <cuda.h>
#include <dlfcn.h>
#include <glob.h>
#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace forefetch::tracer {
namespace {

constexpr int kOldestMajor = 12;

std::string Folder(const std::string& path) { return path.substr(0, path.rfind('/')); }

// The path of a loaded library whose file name starts with `prefix`, or "".
std::string LoadedLibrary(std::string_view prefix) {
  struct Search {
    std::string_view prefix;
    const char* found;
  } search{prefix, ""};
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t /*size*/, void* data) {
        auto& state = *static_cast<Search*>(data);
        const std::string_view path = library->dlpi_name;
        if (!path.substr(path.rfind('/') + 1).starts_with(state.prefix)) return 0;
        state.found = library->dlpi_name;
        return 1;
      },
      &search);
  return search.found;
}

// The newest CUDA major version that the loaded driver supports: a newer CUPTI refuses to start.
int DriverMajor() {
  int version = CUDA_VERSION;
  if (void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD)) {
    if (void* symbol = dlsym(driver, "cuDriverGetVersion")) {
      reinterpret_cast<decltype(&cuDriverGetVersion)>(symbol)(&version);
    }
    dlclose(driver);
  }
  return version / 1000;
}

std::vector<int> MajorsToTry(const std::string& runtime) {
  std::vector<int> majors;
  const std::size_t suffix = runtime.rfind(".so.");
  int in_use = 0;
  if (suffix != std::string::npos && absl::SimpleAtoi(runtime.substr(suffix + 4, 2), &in_use)) {
    majors.push_back(in_use);
  }
  for (int major = DriverMajor(); major >= kOldestMajor; --major) {
    if (major != in_use) majors.push_back(major);
  }
  return majors;
}

std::vector<std::string> Variables(std::initializer_list<const char*> names) {
  std::vector<std::string> values;
  for (const char* name : names) {
    const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): only read.
    if (value != nullptr && *value != '\0') values.emplace_back(value);
  }
  return values;
}

// Prefixes that may hold a Python's lib/pythonX.Y.
std::vector<std::string> PythonPrefixes() {
  std::vector<std::string> prefixes = Variables({"VIRTUAL_ENV", "CONDA_PREFIX"});
  for (const std::string& path : Variables({"PATH"})) {
    for (const absl::string_view folder : absl::StrSplit(path, ':')) {
      if (!folder.empty() && folder[0] == '/') prefixes.push_back(Folder(std::string(folder)));
    }
  }
  for (const std::string& home : Variables({"HOME"})) prefixes.push_back(home + "/.local");
  return prefixes;
}

// Adds the files that match `pattern` under `root`, which is taken literally.
void AddMatches(const std::string& root, const std::string& pattern,
                std::vector<std::string>& paths) {
  const std::string literal = absl::StrReplaceAll(
      root, {{"\\", "\\\\"}, {"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}, {"{", "\\{"}});
  glob_t matches{};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): only GLOB_TILDE makes it unsafe.
  if (glob((literal + pattern).c_str(), GLOB_BRACE, nullptr, &matches) == 0) {
    for (std::size_t i = 0; i < matches.gl_pathc; ++i) {
      const std::string path = matches.gl_pathv[i];
      if (std::ranges::find(paths, path) == paths.end()) paths.push_back(path);
    }
  }
  globfree(&matches);
}

}  // namespace

std::vector<std::string> CuptiCandidates() {
  const std::string runtime = LoadedLibrary("libcudart.so");
  std::vector<std::string> paths;
  for (const int major : MajorsToTry(runtime)) {
    const std::string name = absl::StrCat("libcupti.so.", major);
    const std::string in_toolkit = "/{extras/CUPTI/lib64,lib64,lib}/" + name;
    paths.push_back(name);
    if (!runtime.empty()) {
      AddMatches(Folder(runtime), "/{.,../../cuda_cupti/lib,../extras/CUPTI/lib64}/" + name, paths);
    }
    for (const std::string& root : Variables({"CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"})) {
      AddMatches(root, in_toolkit, paths);
    }
    AddMatches("/usr/local", absl::StrCat("/cuda{,-", major, "*}", in_toolkit), paths);
    for (const std::string& prefix : PythonPrefixes()) {
      AddMatches(prefix,
                 absl::StrCat("/lib/python3*/{site,dist}-packages/nvidia/{cu", major,
                              ",cuda_cupti}/lib/", name),
                 paths);
    }
  }
  return paths;
}

absl::StatusOr<CuptiLibrary> OpenCupti() {
  // Two copies in one process would each believe that they were the driver's only tool.
  const std::string loaded = LoadedLibrary("libcupti");
  for (const std::string& path : loaded.empty() ? CuptiCandidates() : std::vector{loaded}) {
    if (void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
      return CuptiLibrary{handle, LoadedLibrary("libcupti")};
    }
    dlerror();  // NOLINT(concurrency-mt-unsafe): per thread. The program must not see our error.
  }
  return absl::NotFoundError(
      "CUPTI was not found on the library path, in a CUDA toolkit or in Python's packages; add the "
      "folder that holds libcupti.so to LD_LIBRARY_PATH");
}

}  // namespace forefetch::tracer
