#include "shim/engines/pinned/tiers/tiers.h"

#include <algorithm>

#include "tracer/record/recorder.h"

namespace forefetch::pinned {
namespace {

constexpr Bytes kSmallestTimedTransfer = MiB(8);
constexpr double kDirtyShareMemory = 0.02;
// Until it has been timed. Unpacking reads 0.7 bytes for each that it writes.
constexpr double kUnpackedPerMemoryByte = 0.5;
// Of the largest segments: one in either tier, and those that are being staged or packed.
constexpr Bytes kSegmentsOfMargin = 6;

// Whatever else goes on only slows a transfer or a kernel, so the best rate seen is the true one.
bool Improve(double& rate, bool& measured, Bytes bytes, double ns) {
  if (ns <= 0 || (std::exchange(measured, true) && static_cast<double>(bytes) / ns <= rate))
    return false;
  rate = static_cast<double>(bytes) / ns;
  return true;
}

double NsFor(Bytes bytes, const Event& start, const Event& end) {
  return bytes >= kSmallestTimedTransfer ? end.NsSince(start).value_or(0) : 0;
}

}  // namespace

double MemoryBytesPerNs(CUdevice device) {
  int kilohertz = 0;
  int bits = 0;
  Cuda().DeviceGetAttribute(&kilohertz, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, device);
  Cuda().DeviceGetAttribute(&bits, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, device);
  return 2 * (kilohertz / 1e6) * (bits / 8.0);  // Two transfers a clock.
}

Tiers::Tiers(CUdevice device, HostLedger& ledger)
    : card(device, nullptr), host(device, &ledger), device_(device), accessors_{device} {
  if (const double memory = MemoryBytesPerNs(device); memory > 0)
    costs_.unpack_bytes_per_ns = kUnpackedPerMemoryByte * memory;
}

Bytes Tiers::UnpackingMargin() const {
  return kSegmentsOfMargin * std::min(MiB(128), RoundUp(card.limit() / 8, kGranule));
}

bool Tiers::AssureUnpacking(Bytes raw) {
  if (!host.Assure(Minus(raw + incoming + UnpackingMargin(), card.limit()))) return false;
  assured_ = true;
  return true;
}

void Tiers::EndAssurance() { assured_ = !host.Assure(0); }

void Tiers::Give(Backing& chunks) {
  const Backing given = std::exchange(chunks, {});
  if (!given.empty()) (given.front().on_host ? host : card).Give(given);
}

std::vector<CUdevice> Tiers::accessors() const {
  const absl::MutexLock lock(&mutex_);
  return accessors_;
}

bool Tiers::AddAccessor(CUdevice peer) {
  const absl::MutexLock lock(&mutex_);
  if (std::ranges::count(accessors_, peer) > 0) return false;
  accessors_.push_back(peer);
  return true;
}

Costs Tiers::costs() const {
  const absl::MutexLock lock(&mutex_);
  return costs_;
}

void Tiers::NoteTransfer(Bytes bytes, const Event& start, const Event& end) {
  const double ns = NsFor(bytes, start, end);
  const absl::MutexLock lock(&mutex_);
  if (Improve(costs_.link_bytes_per_ns, link_measured_, bytes, ns)) RecordRates();
}

void Tiers::NoteUnpacking(Bytes bytes, const Event& start, const Event& end) {
  const double ns = NsFor(bytes, start, end);
  const absl::MutexLock lock(&mutex_);
  if (Improve(costs_.unpack_bytes_per_ns, unpacking_measured_, bytes, ns)) RecordRates();
}

void Tiers::RecordRates() const {
  if (!tracer::Recording()) return;
  const auto per_second = [](bool measured, double rate) {
    return measured ? static_cast<std::uint64_t>(rate * 1e9) : 0;
  };
  tracer::Record(
      tracer::Link{.device = device_,
                   .to_gpu = per_second(link_measured_, costs_.link_bytes_per_ns),
                   .unpack = per_second(unpacking_measured_, costs_.unpack_bytes_per_ns)});
}

void Tiers::NoteDeparture(bool dirty) {
  const absl::MutexLock lock(&mutex_);
  costs_.dirty_share += kDirtyShareMemory * ((dirty ? 1 : 0) - costs_.dirty_share);
}

}  // namespace forefetch::pinned
