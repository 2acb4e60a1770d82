// The labels that a program has put on address ranges.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <utility>

#include "absl/container/btree_map.h"

namespace forefetch::tracer {

inline constexpr std::size_t kMaxLabels = std::size_t{1} << 18;
inline constexpr std::size_t kMaxLabelBytes = 4096;

// Disjoint ranges, each with a value. Not thread-safe.
template <typename Value>
class LabelMap {
 public:
  struct Entry {
    std::uint64_t size;
    Value value;
  };

  // Removes every range that overlaps the given one.
  void Erase(std::uint64_t address, std::uint64_t size) {
    auto entry = entries_.lower_bound(address);
    if (entry != entries_.begin() && Covers(*std::prev(entry), address)) --entry;
    while (entry != entries_.end() && (entry->first < address || entry->first - address < size)) {
      entry = entries_.erase(entry);
    }
  }

  // Replaces what it overlaps. Returns false, adding nothing, when kMaxLabels remain.
  bool Set(std::uint64_t address, std::uint64_t size, Value value) {
    Erase(address, size);
    if (entries_.size() >= kMaxLabels) return false;
    entries_.insert_or_assign(address, Entry{size, std::move(value)});
    return true;
  }

  const Value* Find(std::uint64_t address) const {
    const auto next = entries_.upper_bound(address);
    if (next == entries_.begin() || !Covers(*std::prev(next), address)) return nullptr;
    return &std::prev(next)->second.value;
  }

  // Calls visit(value, bytes) for each range that has `bytes` in common with the given one.
  template <typename Visitor>
  void ForEachOverlap(std::uint64_t address, std::uint64_t size, Visitor visit) const {
    auto entry = entries_.upper_bound(address);
    if (entry != entries_.begin() && Covers(*std::prev(entry), address)) --entry;
    for (; entry != entries_.end(); ++entry) {
      const std::uint64_t start = std::max(entry->first, address);
      if (start - address >= size) break;
      visit(entry->second.value,
            std::min(entry->second.size - (start - entry->first), size - (start - address)));
    }
  }

  const absl::btree_map<std::uint64_t, Entry>& entries() const { return entries_; }

 private:
  static bool Covers(const std::pair<const std::uint64_t, Entry>& entry, std::uint64_t address) {
    return address - entry.first < entry.second.size;
  }

  absl::btree_map<std::uint64_t, Entry> entries_;
};

}  // namespace forefetch::tracer
