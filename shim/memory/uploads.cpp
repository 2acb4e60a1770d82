#include "shim/memory/uploads.h"

#include <algorithm>
#include <cmath>

#include "prefetch/model/identity.h"

namespace forefetch {
namespace {

constexpr Bytes kLargestElement = 16;
// Such as a table of frequencies, which every layer is given.
constexpr Bytes kLargestTiny = KiB(64);
// From here on, 32 bits are more likely a float, or a reciprocal for division, than a count.
constexpr std::uint64_t kLeastFloat = 1U << 29U;
constexpr Bytes kLargestPadding = 512;
constexpr std::size_t kMostUploads = 1 << 20;
constexpr std::size_t kMostShapes = 2048;
constexpr std::size_t kMostStarts = 1 << 14;
constexpr std::size_t kMostTrusted = 64;

std::vector<std::uint64_t> Distinct(std::vector<std::uint64_t> values) {
  std::ranges::sort(values);
  values.erase(std::ranges::unique(values).begin(), values.end());
  return values;
}

// Rows times columns, and those times a few frames or planes.
std::vector<std::uint64_t> CountsIn(std::span<const std::uint64_t> numbers, Bytes most) {
  constexpr std::uint64_t kFew = 64;
  std::vector<std::uint64_t> sorted = Distinct({numbers.begin(), numbers.end()});
  std::erase(sorted, 0);
  std::vector<std::uint64_t> counts = {1};
  for (const std::uint64_t largest : {most, most, kFew}) {
    const std::size_t known = counts.size();
    for (std::size_t i = 0; i < known; ++i) {
      for (const std::uint64_t number : sorted) {
        if (number <= std::min(largest, most / counts[i])) counts.push_back(counts[i] * number);
      }
    }
    counts = Distinct(std::move(counts));
  }
  return counts;
}

// Whether an argument, or its product with another number, counts the tensor's elements or its
// blocks of quantised ones.
bool SpellsOut(std::span<const std::uint64_t> numbers, Bytes size) {
  constexpr Bytes kLargestBlock = 256;  // In elements, and in bytes.
  const auto counts = [&](std::uint64_t one, std::uint64_t other) {
    return other > 0 && one <= size * 8 / other && one * other * kLargestBlock >= size &&
           size * kLargestBlock % (one * other) == 0;
  };
  return std::ranges::any_of(numbers.subspan(Uploads::kGridNumbers), [&](std::uint64_t argument) {
    return argument > 1 &&
           (counts(argument, 1) || std::ranges::any_of(numbers, [&](std::uint64_t other) {
              return counts(argument, other);
            }));
  });
}

}  // namespace

void Uploads::ForgetShapes() {
  trusted_.clear();
  shapes_.clear();
}

void Uploads::Cut(std::uint64_t address) {
  const auto after = uploads_.lower_bound(address);
  if (after == uploads_.begin()) return;
  auto& [start, before] = *std::prev(after);
  if (start + before.size <= address) return;
  const Bytes rest = start + before.size - address;
  before.size -= rest;
  uploads_.emplace(address, Upload{rest});
}

void Uploads::Add(Range upload) {
  if (uploads_.size() >= kMostUploads) return;
  // It may be a tensor in place of part of another, or a piece of that one.
  Cut(upload.address);
  Cut(upload.end());
  const auto first = uploads_.upper_bound(upload.address);
  const auto last = uploads_.lower_bound(upload.end());
  if (std::any_of(first, last, [](const auto& entry) { return entry.second.named; }))
    ForgetShapes();
  uploads_.erase(first, last);
  uploads_[upload.address].size = upload.size;
}

Bytes Uploads::TensorAt(std::uint64_t start) const {
  auto last = uploads_.find(start);
  for (auto next = std::next(last); next != uploads_.end() && !next->second.named; ++next)
    last = next;
  return last->first + last->second.size - start;
}

bool Uploads::IsBoundary(std::uint64_t address) const {
  const auto after = uploads_.lower_bound(address);
  return address == buffer_.end() || (after != uploads_.end() && after->first == address) ||
         (after != uploads_.begin() &&
          std::prev(after)->first + std::prev(after)->second.size == address);
}

Range Uploads::RowAt(std::uint64_t start) const {
  const auto own = uploads_.find(start);
  const Bytes size = own->second.size;
  const auto follows = [&](auto one, auto next) {
    return one->second.size == size && next->second.size == size &&
           next->first - one->first - size < kLargestPadding;
  };
  auto first = own;
  while (first != uploads_.begin() && follows(std::prev(first), first)) --first;
  auto last = own;
  while (std::next(last) != uploads_.end() && follows(last, std::next(last))) ++last;
  return {first->first, last->first + size - first->first};
}

Uploads::Shape& Uploads::Note(std::uint64_t address, Role role,
                              std::span<const std::uint64_t> numbers) {
  std::uint64_t key = StableMix(role.family, role.argument);
  for (const std::uint64_t number : numbers) key = StableMix(key, number);
  if (shapes_.size() >= kMostShapes && !shapes_.contains(key)) {
    absl::erase_if(shapes_, [](const auto& entry) { return entry.second.size == 0; });
    if (shapes_.size() >= kMostShapes / 2) ForgetShapes();
  }
  const auto [known, added] = shapes_.try_emplace(key);
  Shape& shape = known->second;
  if (added) shape = {role, {numbers.begin(), numbers.end()}, CountsIn(numbers, buffer_.size * 8)};
  shape.highest = std::max(shape.highest, address);
  if (shape.starts.contains(address)) return shape;
  if (shape.starts.size() >= kMostStarts) shape.starts.clear();

  std::vector<Bytes>& lengths = shape.starts[address];
  const Bytes own = uploads_.at(address).size;
  if (!shape.row.Holds(address)) shape.row = RowAt(address);
  if (shape.row.size >= kStartsToTrust * own) {
    shape.before = std::min(shape.before, address - shape.row.address);
    shape.after = std::min(shape.after, shape.row.end() - address);
  }
  for (const std::uint64_t count : shape.counts) {
    for (Bytes length = count; length <= count * kLargestElement; length *= 2) {
      if (length > own && length <= Bound(shape) && IsBoundary(address + length))
        lengths.push_back(length);
    }
  }
  return shape;
}

void Uploads::Judge(Shape& shape) {
  if (shape.size > 0 || shape.starts.size() < kStartsToTrust) return;
  // A few are enough to tell.
  std::vector<Bytes> sizes;
  for (const auto& [start, lengths] : shape.starts) {
    if (sizes.size() < 8 * kStartsToTrust) sizes.push_back(TensorAt(start));
  }
  const Bytes least = std::ranges::min(sizes);
  if (std::cmp_less(std::ranges::count(sizes, least), kStartsToTrust) ||
      !SpellsOut(shape.numbers, least)) {
    return;
  }
  shape.size = least;
  std::vector<const Shape*>& siblings = trusted_[shape.role.family];
  if (siblings.size() == kMostTrusted) siblings.erase(siblings.begin() + (kMostTrusted / 2));
  siblings.push_back(&shape);
}

// A launch reads more than a trusted one only by as much as its numbers are larger.
double Uploads::Growth(const Shape& shape, const Shape& sibling, Bytes tensor) const {
  const double own = static_cast<double>(tensor) / static_cast<double>(sibling.size);
  double growth = 1;
  double largest_argument = 1;
  bool explained = false;
  for (std::size_t i = 0; i < shape.numbers.size(); ++i) {
    const std::uint64_t number = shape.numbers[i];
    const double ratio = static_cast<double>(number) /
                         static_cast<double>(std::max<std::uint64_t>(sibling.numbers[i], 1));
    // Too large for the buffer, it is a float, a reciprocal or two numbers side by side.
    const bool no_length = number >= kLeastFloat && ratio * static_cast<double>(sibling.size) >
                                                        static_cast<double>(buffer_.size);
    if (ratio <= 1 || no_length) continue;
    if (i != kGridNumbers - 1) growth *= ratio;  // That one is the product of two others.
    if (i < kGridNumbers) continue;
    largest_argument = std::max(largest_argument, ratio);
    explained |= std::abs(ratio - own) < own * 1e-6;
  }
  // An argument has grown just as the tensor has, as for a model's output head. That one length
  // shows in several numbers, and instances of one template differ in their grids.
  return explained ? largest_argument : growth;
}

std::optional<Bytes> Uploads::Extrapolate(const Shape& shape, std::uint64_t address) const {
  const auto siblings = trusted_.find(shape.role.family);
  if (siblings == trusted_.end()) return std::nullopt;
  const Bytes tensor = TensorAt(address);
  std::optional<double> least;
  for (const Shape* sibling : siblings->second) {
    // A fused kernel is given a second tensor like its first.
    const bool twin = address != buffer_.address &&
                      (sibling->size == tensor || sibling->size == uploads_.at(address).size);
    if (sibling->numbers.size() != shape.numbers.size() ||
        (sibling->role.argument != shape.role.argument && !twin)) {
      continue;
    }
    least = std::min(least.value_or(static_cast<double>(Bound(shape))),
                     static_cast<double>(sibling->size) * Growth(shape, *sibling, tensor));
  }
  return least ? std::optional(static_cast<Bytes>(std::llround(*least))) : std::nullopt;
}

std::optional<Range> Uploads::Reach(std::uint64_t address, Role role,
                                    std::span<const std::uint64_t> numbers) {
  const auto upload = uploads_.find(address);
  if (upload == uploads_.end()) return std::nullopt;
  upload->second.named = true;
  Shape& shape = Note(address, role, numbers);
  Judge(shape);

  Bytes reach = std::max(shape.size, upload->second.size);
  if (shape.size == 0) {
    const Bytes tensor = TensorAt(address);
    std::optional<Bytes> guess = Extrapolate(shape, address);
    if (!guess && tensor <= kLargestTiny && address != buffer_.address &&
        SpellsOut(shape.numbers, tensor)) {
      for (const std::uint64_t number : numbers) {
        if (number < kLeastFloat) guess = std::max(guess.value_or(0), number * kLargestElement);
      }
    }
    if (!guess) return std::nullopt;
    reach = std::max(tensor, *guess);
  }
  for (const Bytes length : shape.starts.at(address)) {
    if (length <= Bound(shape)) reach = std::max(reach, length);
  }
  Range range{address, std::min(reach, buffer_.end() - address)};
  // In a row of like uploads, such as planes or frames, a kernel may read its neighbours. Only the
  // ends of the row, which it cannot have passed, show how many.
  if (shape.after != std::numeric_limits<Bytes>::max() && shape.size == upload->second.size) {
    const Bytes before = std::min(shape.before, address - buffer_.address);
    range = {address - before,
             before + std::max(range.size, std::min(shape.after, buffer_.end() - address))};
  }
  return range;
}

std::vector<Range> Uploads::Tensors() const {
  std::vector<Range> tensors;
  for (const auto& [start, upload] : uploads_) {
    if (upload.named) tensors.push_back({start, TensorAt(start)});
  }
  return tensors;
}

}  // namespace forefetch
