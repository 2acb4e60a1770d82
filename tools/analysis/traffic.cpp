#include "tools/analysis/traffic.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tools/analysis/tally.h"
#include "tools/common/names.h"

namespace forefetch {
namespace {

using tracer::Processor;

// Further ends of a route: a whole NCCL communicator, all past the table's limit, and kRankBase
// minus an NCCL rank.
constexpr Processor kGroup = -2;
constexpr Processor kElsewhere = -3;
constexpr Processor kRankBase = -4;
constexpr Processor kMaxRank = 1 << 30;

constexpr std::size_t kMaxHostShown = 200;

}  // namespace

void Flows::Add(const Route& route, std::uint64_t bytes) {
  Flow& flow = RowOf(flows_, route, Route{kElsewhere, kElsewhere, route.cause, route.counted_from});
  flow.bytes += bytes;
  ++flow.transfers;
}

void Flows::Add(const tracer::NcclCall& call) {
  const bool receive = call.operation == tracer::NcclOperation::kReceive;
  const bool paired = receive || call.operation == tracer::NcclOperation::kSend;
  const Processor peer = paired && call.peer >= 0 ? kRankBase - (call.peer % kMaxRank) : kGroup;
  Add({receive ? peer : call.device, receive ? call.device : peer, NameOf(call.operation),
       "NCCL call arguments"},
      call.bytes);
}

void Traffic::Merge(const Flows& flows, const tracer::Metadata& metadata,
                    const std::string& process) {
  if (!first_host_) first_host_ = metadata.host;
  for (const auto& [route, flow] : flows.flows_) {
    Flow& row = rows_[{Name(route.from, metadata, process), Name(route.to, metadata, process),
                       route.cause, route.counted_from}];
    row.bytes += flow.bytes;
    row.transfers += flow.transfers;
  }
}

std::string Traffic::Name(Processor end, const tracer::Metadata& metadata,
                          const std::string& process) {
  if (end == kGroup) return "NCCL group";
  if (end == kElsewhere) return kOthers;
  if (end <= kRankBase) return absl::StrCat("NCCL rank ", kRankBase - end);
  const std::string where =
      metadata.host == first_host_ ? "" : " on " + CleanText(metadata.host, kMaxHostShown);
  if (end == tracer::kHost) return "host" + where;

  const auto ordinal = static_cast<std::size_t>(end);
  std::string identity = ordinal < metadata.devices.size() ? metadata.devices[ordinal].uuid : "";
  if (identity.empty()) identity = absl::StrCat(ordinal);
  std::string& name = card_names_[identity + where];
  if (name.empty()) {
    const std::string usual = absl::StrCat("GPU ", ordinal, where);
    const bool taken = std::ranges::any_of(
        card_names_, [&usual](const auto& entry) { return entry.second == usual; });
    name = taken ? absl::StrCat(usual, " of ", process) : usual;
  }
  return name;
}

}  // namespace forefetch
