#include "tracer/format/process_metadata.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/driver.h"
#include "base/platform.h"

namespace forefetch::tracer {
namespace {

constexpr std::size_t kMaxCommandBytes = 16384;

std::vector<std::string> CommandLine() {
  std::string bytes(kMaxCommandBytes, '\0');
  const int descriptor = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
  const ssize_t count = descriptor < 0 ? 0 : read(descriptor, bytes.data(), bytes.size());
  if (descriptor >= 0) close(descriptor);
  bytes.resize(count > 0 ? static_cast<std::size_t>(count) - 1 : 0);
  return absl::StrSplit(bytes, absl::ByChar('\0'));
}

std::string DeviceUuid(int ordinal) {
  auto* get_uuid = reinterpret_cast<decltype(&cuDeviceGetUuid)>(DriverSymbol("cuDeviceGetUuid_v2"));
  CUdevice device = 0;
  CUuuid uuid{};
  if (get_uuid == nullptr || Cuda().DeviceGet(&device, ordinal) != CUDA_SUCCESS ||
      get_uuid(&uuid, device) != CUDA_SUCCESS) {
    return "";
  }
  const std::string hex = absl::BytesToHexString({uuid.bytes, sizeof uuid.bytes});
  return absl::StrCat("GPU-", hex.substr(0, 8), "-", hex.substr(8, 4), "-", hex.substr(12, 4), "-",
                      hex.substr(16, 4), "-", hex.substr(20));
}

}  // namespace

std::string HostName() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return host.data();
}

Metadata DescribeProcess() {
  std::vector<std::string> command = CommandLine();
  return {.program = command.front(),
          .arguments = {command.begin() + 1, command.end()},
          .host = HostName(),
          .pid = static_cast<std::uint32_t>(getpid()),
          .rank = Rank() > 0 || LocalRankCount() > 1 ? Rank() : -1};
}

std::vector<Device> DescribeDevices() {
  int count = 0;
  if (Cuda().DeviceGetCount(&count) != CUDA_SUCCESS) count = 0;
  std::vector<Device> devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    const DeviceFacts facts = QueryDevice(ordinal);
    devices.push_back({facts.name, facts.total_memory, DeviceUuid(ordinal)});
  }
  return devices;
}

std::string ShellQuote(std::string_view word) {
  const bool plain = !word.empty() && std::ranges::all_of(word, [](char c) {
    return absl::ascii_isalnum(static_cast<unsigned char>(c)) ||
           std::string_view("%+,-./:=@_").find(c) != std::string_view::npos;
  });
  if (plain) return std::string(word);
  return absl::StrCat("'", absl::StrReplaceAll(std::string(word), {{"'", "'\\''"}}), "'");
}

}  // namespace forefetch::tracer
