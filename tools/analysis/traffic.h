// Bytes between each pair of processors, by cause.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "tracer/events/events.h"

namespace forefetch {

struct Flow {
  std::uint64_t bytes = 0;
  std::uint64_t transfers = 0;
};

// One process's traffic, by its own numbering of devices.
class Flows {
 public:
  static constexpr const char* kByCupti = "CUPTI";
  static constexpr const char* kByEngine = "engine";

  struct Route {
    tracer::Processor from;
    tracer::Processor to;
    const char* cause;  // Both are literals.
    const char* counted_from;

    bool operator==(const Route&) const = default;
    template <typename Hash>
    friend Hash AbslHashValue(Hash hash, const Route& route) {
      return Hash::combine(std::move(hash), route.from, route.to,
                           static_cast<const void*>(route.cause));
    }
  };

  void Add(const Route& route, std::uint64_t bytes);
  void Add(const tracer::NcclCall& call);

 private:
  friend class Traffic;

  absl::flat_hash_map<Route, Flow> flows_;
};

// The traffic of all processes, by the names that a report shows.
class Traffic {
 public:
  // From, to, cause, and how the bytes are known.
  using Route = std::tuple<std::string, std::string, std::string, std::string>;

  // `process` is a name, such as "rank 3".
  void Merge(const Flows& flows, const tracer::Metadata& metadata, const std::string& process);

  const std::map<Route, Flow>& rows() const { return rows_; }

 private:
  std::string Name(tracer::Processor end, const tracer::Metadata& metadata,
                   const std::string& process);

  std::map<Route, Flow> rows_;
  std::optional<std::string> first_host_;
  // Ranks may each call a different card "GPU 0", so names are given by identity.
  std::map<std::string, std::string> card_names_;
};

}  // namespace forefetch
