// The abseil that is linked has cmake/patches/abseil-hash-table-size.patch (CVE-2025-0838).
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "absl/container/flat_hash_set.h"

namespace forefetch {
namespace {

using Table = absl::flat_hash_set<std::uint64_t>;

TEST(AbseilPatch, AHashTableRefusesASizeThatWouldWrapAround) {
  Table table = {7};
  ASSERT_LT(table.max_size(), SIZE_MAX / sizeof(std::uint64_t));
  for (const std::size_t size : {table.max_size() + 1, SIZE_MAX / 8, SIZE_MAX / 2, SIZE_MAX}) {
    EXPECT_THROW(static_cast<void>(Table(size)), std::length_error) << size;
    EXPECT_THROW(table.reserve(size), std::length_error) << size;
    EXPECT_THROW(table.rehash(size), std::length_error) << size;
  }
  table.reserve(1000);
  EXPECT_GE(table.capacity(), 1000);
  EXPECT_EQ(table, Table({7}));
}

}  // namespace
}  // namespace forefetch
