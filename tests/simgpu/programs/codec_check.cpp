// Property tests of the codec's kernels, on simgpu or on a real GPU. Each case must come back
// exactly, whichever of the kernels and the host reference packs it and whichever unpacks it.
// `--speed 1` times the kernels instead, and `--size 1` tells how small the standard input packs.
#include <algorithm>
#include <chrono>
#include <cinttypes>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "prefetch/model/packing.h"
#include "shim/engines/pinned/codec/codec.h"
#include "tests/simgpu/codec/reference.h"
#include "tests/simgpu/codec/weights.h"
#include "tests/simgpu/flags.h"

namespace {

using namespace forefetch;
using namespace forefetch::pinned;
using simgpu::Dtype;
namespace reference = simgpu::reference;
using Words = std::vector<std::uint64_t>;

constexpr Bytes kPage = codec::kPageBytes;

std::string current_case;

void Expect(bool holds, const char* what) {
  if (!holds) simgpu::Fail(current_case.c_str(), what);
}
#define EXPECT(condition) Expect((condition), #condition)
#define OK(call) Expect((call) == CUDA_SUCCESS, #call)

Words Zeros(Bytes size) { return Words(size / sizeof(std::uint64_t)); }
Bytes SizeOf(const Words& words) { return words.size() * sizeof(std::uint64_t); }
reference::Paged PagesOf(Words& words) {
  return reference::Paged(std::as_writable_bytes(std::span(words)));
}

// Every page is an allocation of its own, so that compute-sanitizer sees an access beyond it.
struct Scattered {
  explicit Scattered(const Words& words) {
    for (Bytes at = 0; at < SizeOf(words); at += kPage) {
      CUdeviceptr& page = addresses.emplace_back();
      OK(Cuda().MemAlloc(&page, kPage));
      pages.Append(page, kPage);
      OK(Cuda().MemcpyHtoD(page, &words[at / sizeof(std::uint64_t)], kPage));
    }
  }
  Scattered(const Scattered&) = delete;
  ~Scattered() {
    for (const CUdeviceptr page : addresses) Cuda().MemFree(page);
  }

  Words Download() const {
    Words words = Zeros(pages.bytes());
    for (std::size_t i = 0; i < addresses.size(); ++i)
      OK(Cuda().MemcpyDtoH(&words[i * kPage / sizeof(std::uint64_t)], addresses[i], kPage));
    return words;
  }

  std::vector<CUdeviceptr> addresses;
  PageList pages;
};

struct Bench {
  codec::Tally Count(const std::function<CUresult(CUdeviceptr)>& launch) const {
    OK(tallies.Clear(0, 1, nullptr));
    OK(launch(tallies.address(0)));
    OK(tallies.Fetch(0, 1, nullptr));
    OK(Cuda().CtxSynchronize());
    return tallies[0];
  }
  codec::Tally Pack(const Scattered& packed, const Scattered& raw, codec::Layout layout) const {
    return Count([&](auto at) { return codec.Pack(packed.pages, raw.pages, layout, at, nullptr); });
  }

  Codec codec;
  Tallies tallies;
};

void CheckLayout(const Bench& bench, Words& words, const Scattered& raw, codec::Layout layout) {
  const Bytes size = SizeOf(words);
  Words expected = Zeros(Packing::WithEscapes(layout, size, size / 2).footprint());
  codec::Tally counted{};
  reference::Pack(PagesOf(expected), PagesOf(words), layout, counted);
  const Bytes footprint = Packing::WithEscapes(layout, size, counted.escapes).footprint();
  expected.resize(footprint / sizeof(std::uint64_t));

  const Scattered packed(Zeros(footprint));
  const codec::Tally tally = bench.Pack(packed, raw, layout);
  EXPECT(tally.escapes == counted.escapes && tally.mismatches == 0);
  Words by_kernel = packed.Download();
  Words unpacked = Zeros(size);
  reference::Unpack(PagesOf(unpacked), PagesOf(by_kernel), layout);
  EXPECT(unpacked == words);

  const Scattered by_reference(expected);
  const Scattered restored(Words(words.size(), 0xDBDB'DBDB'DBDB'DBDB));
  OK(bench.codec.Unpack(restored.pages, by_reference.pages, layout, nullptr));
  EXPECT(restored.Download() == words);

  // With too little room it must say so, and write nothing beyond.
  if (const Bytes least = Packing::WithEscapes(layout, size, 0).footprint(); least < footprint) {
    const Scattered cramped(Zeros(least));
    const codec::Tally verdict = bench.Pack(cramped, raw, layout);
    OK(bench.codec.Unpack(restored.pages, cramped.pages, layout, nullptr));
    EXPECT(verdict.escapes == counted.escapes);
    EXPECT((verdict.mismatches == 0) == (restored.Download() == words));
  }
}

void Check(const Bench& bench, const std::string& name, Words words) {
  current_case = name;
  const Scattered raw(words);
  codec::Tally expected{};
  reference::Sample(PagesOf(words), expected);
  const codec::Tally sampled =
      bench.Count([&](auto at) { return bench.codec.Sample(raw.pages, at, nullptr); });
  EXPECT(sampled.sampled_escapes == expected.sampled_escapes);
  EXPECT(sampled.fingerprint == expected.fingerprint);
  for (std::uint32_t number = 0; number < codec::kLayouts; ++number)
    CheckLayout(bench, words, raw, codec::LayoutNumber(number));
  const Packing packing = Packing::Estimate(sampled, SizeOf(words));
  std::printf("%s %.3f %s\n", name.c_str(),
              static_cast<double>(packing.stored) / static_cast<double>(SizeOf(words)),
              WorthPacking(packing.stored, SizeOf(words)) ? "packed" : "raw");
}

Words Weights(Dtype dtype, Bytes size) {
  Words words = Zeros(size);
  simgpu::FillWithWeights(words, dtype, 1);
  return words;
}

// Its 16-bit halves are `half(0)`, `half(1)` and so on.
Words Halves(Bytes size, auto half) {
  Words words = Zeros(size);
  for (std::uint64_t i = 0; i < size / 2; ++i)
    words[i / 4] |= std::uint64_t{static_cast<std::uint16_t>(half(i))} << (i % 4 * 16);
  return words;
}

// Runs of every kind, of any length, with NaNs, infinities and subnormals strewn among them.
Words Medley(std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Words words = Zeros(kPage * (1 + (random() % 3)));
  for (std::span<std::uint64_t> rest = words; !rest.empty();) {
    const auto run = rest.first(std::min<std::size_t>(rest.size(), 1 + (random() % 5000)));
    rest = rest.subspan(run.size());
    if (const std::uint64_t kind = random() % 6; kind < 4) {
      simgpu::FillWithWeights(run, static_cast<Dtype>(kind), random());
    } else {
      std::ranges::fill(run, kind == 4 ? random() : 0);
    }
  }
  constexpr std::array<std::uint64_t, 6> kSpecials = {0x7F80, 0xFF80, 0x7FC1, 0xFFFF, 1, 0x807F};
  for (int i = 0; i < 2000; ++i)
    words[random() % words.size()] = kSpecials.at(random() % 6) << (random() % 4 * 16);
  return words;
}

void CheckAll(const Bench& bench, std::uint64_t seeds) {
  Check(bench, "bf16", Weights(Dtype::kBf16, MiB(6)));
  Check(bench, "fp32", Weights(Dtype::kFp32, MiB(2)));
  Check(bench, "fp16", Weights(Dtype::kFp16, MiB(2)));
  Check(bench, "noise", Weights(Dtype::kNoise, MiB(6)));
  Check(bench, "zeros", Zeros(MiB(2)));
  Check(bench, "ones", Halves(MiB(2), [](auto) { return 0xFFFF; }));
  // Every pattern, as either half of a value: first among its neighbours, then among strangers.
  Check(bench, "counting", Halves(MiB(2), [](auto i) { return i + (i >> 16); }));
  Check(bench, "shuffled", Halves(MiB(2), [](auto i) { return (i + (i >> 16)) * 40'503; }));
  for (std::uint64_t seed = 1; seed <= seeds; ++seed)
    Check(bench, "medley-" + std::to_string(seed), Medley(seed));
}

Packing Estimate(const Bench& bench, const Scattered& raw) {
  const auto sample = [&](auto at) { return bench.codec.Sample(raw.pages, at, nullptr); };
  return Packing::Estimate(bench.Count(sample), raw.pages.bytes());
}

void Time(const Bench& bench, const char* name, Dtype dtype) {
  current_case = name;
  constexpr Bytes kSize = codec::kMostPages * kPage;
  constexpr int kRepeats = 20;
  const Words words = Weights(dtype, kSize);
  const Scattered raw(words);
  const Packing packing = Estimate(bench, raw);
  const Scattered packed(Zeros(packing.footprint() + kPage));
  const auto rate = [&](auto launch) {
    const Event start = Event::Record(nullptr, Event::Timing::kOn);
    for (int i = 0; i < kRepeats; ++i) OK(launch(bench.tallies.address(0)));
    const Event end = Event::Record(nullptr, Event::Timing::kOn);
    OK(end.Synchronize());
    return kRepeats * static_cast<double>(kSize) / end.NsSince(start).value_or(0);
  };
  const double sampling = rate([&](auto at) { return bench.codec.Sample(raw.pages, at, nullptr); });
  const double packing_rate = rate([&](auto at) {
    OK(bench.tallies.Clear(0, 1, nullptr));
    return bench.codec.Pack(packed.pages, raw.pages, packing.layout, at, nullptr);
  });
  const double unpacking = rate(
      [&](auto) { return bench.codec.Unpack(raw.pages, packed.pages, packing.layout, nullptr); });
  EXPECT(raw.Download() == words);
  std::printf("%s, GB/s of raw bytes: sampling %.0f, packing and checking %.0f, unpacking %.0f\n",
              name, sampling, packing_rate, unpacking);
}

// Prints its raw and its stored size, cut into segments that are each judged as the engine does.
void Measure(const Bench& bench) {
  current_case = "the standard input";
  Bytes raw_bytes = 0;
  Bytes stored = 0;
  while (true) {
    Words words = Zeros(MiB(32));
    const Bytes size = RoundDown(std::fread(words.data(), 1, SizeOf(words), stdin), kPage);
    if (size == 0) break;
    words.resize(size / sizeof(std::uint64_t));
    const Scattered raw(words);
    const codec::Layout layout = Estimate(bench, raw).layout;
    const Scattered packed(Zeros(Packing::WithEscapes(layout, size, size / 2).footprint()));
    const codec::Tally tally = bench.Pack(packed, raw, layout);
    EXPECT(tally.mismatches == 0);
    const Bytes packed_size = Packing::WithEscapes(layout, size, tally.escapes).stored;
    raw_bytes += size;
    stored += WorthPacking(packed_size, size) ? packed_size : size;
  }
  std::printf("%" PRIu64 " %" PRIu64 "\n", raw_bytes, stored);
}

}  // namespace

int main(int argc, char** argv) {
  std::uint64_t seeds = 4;
  std::uint64_t speed = 0;
  std::uint64_t size = 0;
  simgpu::ParseFlags(std::span(argv + 1, argc - 1),
                     {{"--seeds", &seeds, 0}, {"--speed", &speed, 0}, {"--size", &size, 0}},
                     "[--seeds N] [--speed 1] [--size 1]");
  CUcontext context = nullptr;
  OK(Cuda().Init(0));
  OK(Cuda().DevicePrimaryCtxRetain(&context, 0));
  OK(Cuda().CtxSetCurrent(context));
  const auto began = std::chrono::steady_clock::now();
  const Bench bench;
  EXPECT(bench.codec && bench.tallies);
  if (size != 0) {
    Measure(bench);
    return 0;
  }
  if (speed == 0) {
    CheckAll(bench, seeds);
    return 0;
  }
  const std::chrono::duration<double, std::milli> load = std::chrono::steady_clock::now() - began;
  std::printf("loading the kernels: %.0f ms\n", load.count());
  Time(bench, "bf16", Dtype::kBf16);
  Time(bench, "fp32", Dtype::kFp32);
  Time(bench, "fp16", Dtype::kFp16);
}
