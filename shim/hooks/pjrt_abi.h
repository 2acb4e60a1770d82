// The few parts of PJRT's C interface, major version 0, that forefetch uses. It only ever grows at
// its ends: each structure begins with its own size, and functions keep their places in the table.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace forefetch::pjrt {

// Every function takes its arguments and results in one structure, and gives null or an error.
using Function = void* (*)(void* arguments);

enum class Slot : std::uint8_t {
  kErrorDestroy = 0,
  kEventDestroy = 5,
  kEventIsReady = 6,
  kEventError = 7,
  kClientCreate = 10,
  kClientDestroy = 11,
  kClientDevices = 15,
  kDeviceMemoryStats = 34,
  kExecute = 55,
  kBufferDestroy = 58,
  kBufferSize = 64,
  kBufferDelete = 67,
  kBufferIsDeleted = 68,
  kBufferReadyEvent = 72,
  kBufferAddress = 76,
  kBufferDonate = 125,
  kBufferBitcast = 131,
  kDeviceClearMemoryStats = 135,
};

struct Header {
  std::size_t size;
  void* extension = nullptr;
};

// The functions follow it.
struct Table {
  Header header;
  Header version;
  int major;
  int minor;
};

// What most functions take: an object, and then a result.
template <typename Result = void*>
struct Query {
  Header header{sizeof(Query)};
  void* object;
  Result result{};
};

struct Option {
  static constexpr int kText = 0;
  static constexpr int kInteger = 1;

  Header header;
  const char* name;
  std::size_t name_size;
  int type;
  union {
    const char* text;
    std::int64_t integer;
  };
  std::size_t value_size;
};

struct ClientCreate {
  Header header;
  const Option* options;
  std::size_t option_count;
  std::array<void*, 4> key_value_store;
  void* client;
};

struct Devices {
  void* const* list;
  std::size_t count;
};

struct MemoryStats {
  struct Figure {
    std::int64_t value;
    bool is_set;
  };

  std::int64_t in_use;
  Figure peak_in_use, allocations, largest, limit, reserved, peak_reserved, reservable,
      largest_free, in_pools, peak_in_pools;
  std::array<Figure, 8> newer;
};

struct Execute {
  Header header;
  void* executable;
  void* options;
  void* const* const* arguments;  // For each device.
  std::size_t device_count;
  std::size_t argument_count;
};

}  // namespace forefetch::pjrt
