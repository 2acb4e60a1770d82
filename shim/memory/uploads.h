// Guesses at the tensors of a buffer that was filled one upload at a time.
//
// A kernel that is given an upload's start may read that tensor, or sweep on through the buffer.
// What tells the two apart is the rest of the launch: its *shape*, the numbers that it is given.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "shim/memory/range.h"

namespace forefetch {

// Not thread-safe.
class Uploads {
 public:
  // A shape is trusted once it has been given this many tensors of one size.
  static constexpr std::size_t kStartsToTrust = 4;
  // A launch's numbers begin with its blocks, the threads of one, and the threads of all.
  static constexpr std::size_t kGridNumbers = 3;

  explicit Uploads(Range buffer) : buffer_(buffer) {}

  void Add(Range upload);
  bool Starts(std::uint64_t address) const { return uploads_.contains(address); }

  // One argument of a family of kernels, whose launches all give their numbers in one order.
  struct Role {
    std::uint64_t family;
    std::size_t argument;
  };
  // What a launch that is given the address may use, or nothing if that is any of the buffer.
  std::optional<Range> Reach(std::uint64_t address, Role role,
                             std::span<const std::uint64_t> numbers);

  // Those whose starts launches have named.
  std::vector<Range> Tensors() const;

 private:
  struct Upload {
    Bytes size = 0;
    bool named = false;
  };
  struct Shape {
    Role role;
    std::vector<std::uint64_t> numbers;
    std::vector<std::uint64_t> counts;  // Products of its numbers.
    // For each start that it was given: the lengths that its counts spell out, and that would end
    // where an upload does.
    absl::flat_hash_map<std::uint64_t, std::vector<Bytes>> starts{};
    std::uint64_t highest = 0;
    Bytes size = 0;  // Of its tensors, once it is trusted.
    // Of the rows of like uploads that it has been given: the latest, and the least that there was
    // of one before and after the address.
    Range row{};
    Bytes before = std::numeric_limits<Bytes>::max();
    Bytes after = std::numeric_limits<Bytes>::max();
  };

  void Cut(std::uint64_t address);
  // A tensor may have come in pieces, so it runs to the next start that a launch has named.
  Bytes TensorAt(std::uint64_t start) const;
  bool IsBoundary(std::uint64_t address) const;
  // No launch of that shape reaches further, or one of them would have left the buffer.
  Bytes Bound(const Shape& shape) const { return buffer_.end() - shape.highest; }
  Shape& Note(std::uint64_t address, Role role, std::span<const std::uint64_t> numbers);
  // The uploads of one size that lie end to end with this one.
  Range RowAt(std::uint64_t start) const;
  void Judge(Shape& shape);
  double Growth(const Shape& shape, const Shape& sibling, Bytes tensor) const;
  std::optional<Bytes> Extrapolate(const Shape& shape, std::uint64_t address) const;
  void ForgetShapes();

  const Range buffer_;
  absl::btree_map<std::uint64_t, Upload> uploads_;
  absl::node_hash_map<std::uint64_t, Shape> shapes_;
  absl::flat_hash_map<std::uint64_t, std::vector<const Shape*>> trusted_;  // By family.
};

}  // namespace forefetch
