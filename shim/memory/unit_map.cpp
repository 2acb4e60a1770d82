#include "shim/memory/unit_map.h"

namespace forefetch {

std::vector<UnitMap::Unit> UnitMap::Add(const Region& region, const Granularity& granularity) {
  std::vector<Unit> units;
  granularity.ForEachPiece(region.identity, 0, region.size(), [&](const Granularity::Piece& piece) {
    units.push_back(
        {piece.unit, {region.id, {region.address + piece.offset, piece.size}}, piece.offset});
  });
  const absl::MutexLock lock(&mutex_);
  for (const Unit& unit : units) {
    by_id_.insert_or_assign(unit.id, unit);
    by_end_.insert_or_assign(unit.span.range.end(), unit);
  }
  return units;
}

std::vector<UnitMap::Unit> UnitMap::Remove(const Region& region) {
  std::vector<Unit> units;
  const absl::MutexLock lock(&mutex_);
  for (auto it = by_end_.upper_bound(region.address);
       it != by_end_.end() && it->second.span.region == region.id; it = by_end_.erase(it)) {
    units.push_back(it->second);
    by_id_.erase(it->second.id);
  }
  return units;
}

std::optional<UnitMap::Unit> UnitMap::Find(UnitId id) const {
  const absl::MutexLock lock(&mutex_);
  const auto it = by_id_.find(id);
  return it == by_id_.end() ? std::nullopt : std::optional(it->second);
}

std::optional<UnitMap::Unit> UnitMap::At(CUdeviceptr address) const {
  const absl::MutexLock lock(&mutex_);
  const auto it = by_end_.upper_bound(address);
  if (it == by_end_.end() || !it->second.span.range.Holds(address)) return std::nullopt;
  return it->second;
}

}  // namespace forefetch
