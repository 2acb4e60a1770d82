// Programs that get their memory as PyTorch does: loading a model, dropping tensors, freeing it
// all.
#include "tests/programs/tensors.h"

#include "tests/programs/measures.h"

namespace sample {
namespace {

constexpr std::size_t kWeights = 17;  // 155 MiB, for a card of 128 MiB.
constexpr std::size_t kModelBytes = 156 * kMiB;

// None is a multiple of a page, so neighbours share one.
std::size_t WeightBytes(Word seed) { return 9 * kMiB + (seed % 3) * 100'000 + 4104; }

Model Load(cudaStream_t stream, std::size_t weights = kWeights) {
  return {stream, weights, [=](Word seed) {
            // A kernel is quicker than an upload, so only its end comes from the host.
            const Buffer weight = NewTensor(WeightBytes(seed), seed, stream);
            std::vector<Word> words(512, seed);
            Upload(weight.data + weight.words - words.size(), words.data(), 4096, stream);
            return weight;
          }};
}

void RunAndPrint(const Model& model) {
  MeasureSteady(model);
  model.PrintEveryByte();
  ExpectReportsPassedOn();
}

template <std::size_t kWarmUpBytes>
void Loaded() {
  cudaStream_t stream = NewStream();
  WarmUp(kWarmUpBytes, stream);
  const Model model = Load(stream);
  if (kWarmUpBytes == kModelBytes) Expect(Torch().Reserved() == kModelBytes);
  RunAndPrint(model);
}

// The warm-up block may not be split, so it stays in the cache beside the weights' own segments.
void MaxSplitSize() {
  Torch().SetMaxSplitSize(32 * kMiB);
  cudaStream_t stream = NewStream();
  WarmUp(kModelBytes, stream);
  const Model model = Load(stream);
  Expect(Torch().Reserved() > 2 * kModelBytes);
  RunAndPrint(model);
  Measure("host", HostBytes());
}

[[gnu::noinline]] void ClearStack() {
  std::array<char, 32768> below{};
  explicit_bzero(below.data(), below.size());
}

// How often a struct that is left uninitialised here would hold that address.
[[gnu::noinline]] std::size_t CountOnStack(const Word* address) {
  const auto* frame = static_cast<const volatile Word*>(__builtin_frame_address(0));
  std::size_t count = 0;
  for (const volatile Word* word = frame - 2048; word < frame - 32; ++word)
    count += *word == AddressOf(address) ? 1 : 0;
  return count;
}

// Words that are no pointers must not come to name a weight.
void StrayWords() {
  cudaStream_t stream = NewStream();
  WarmUp(kModelBytes + 4 * kMiB, stream);
  const Model model = Load(stream);
  Measure("upper_half", AddressOf(model.layers[0].data) >> 32U);
  model.Run();
  ClearStack();
  model.Read(model.layers[5]);
  Measure("left_by_a_launch", CountOnStack(model.layers[0].data));
  ClearStack();
  Drop(EmptyTensor(2 * kMiB, stream));
  Measure("left_by_a_report", CountOnStack(model.layers[0].data));
  Expect(Torch().Reserved() == kModelBytes + 4 * kMiB);
  model.PrintEveryByte();
}

// Each row of these copies lies in another page, and most in another tensor than the first row.
void StridedCopies() {
  constexpr std::size_t kWidth = 256;
  constexpr std::size_t kRows = 30;
  constexpr std::size_t kPitch = 3 * kMiB;
  cudaStream_t stream = NewStream();
  WarmUp(kModelBytes, stream);
  const Model model = Load(stream);
  const Buffer packed = NewTensor(kWidth * kRows, 99, stream);
  const auto copy = [&](Buffer to, std::size_t to_pitch, Buffer from, std::size_t from_pitch) {
    CUDA_MEMCPY2D rows{};
    rows.srcMemoryType = rows.dstMemoryType = CU_MEMORYTYPE_DEVICE;
    rows.srcDevice = AddressOf(from.data);
    rows.srcPitch = from_pitch;
    rows.dstDevice = AddressOf(to.data);
    rows.dstPitch = to_pitch;
    rows.WidthInBytes = kWidth;
    rows.Height = kRows;
    Ok(cuMemcpy2DAsync(&rows, stream));
  };
  MeasureSteady(model);
  // Between them, the two starts reach every weight.
  for (const Buffer start : {model.layers[0], model.layers[7]}) {
    copy(start, kPitch, packed, kWidth);
    model.Run(2);
    Ok(cuMemsetD2D8Async(AddressOf(start.data) + 128, kPitch, 0x77, 8, kRows, stream));
    model.Run(2);
    copy(packed, kWidth, start, kPitch);
    Print(Download(packed, stream));
    model.Run(2);
  }
  model.PrintEveryByte();
}

// A block much larger than the card is dropped, and a model that fits is carved from it.
template <bool kWritten>
void DroppedBlock() {
  cudaStream_t stream = NewStream();
  const Buffer scratch = NewTensor(4096, 1, stream);
  const Buffer block = EmptyTensor(kModelBytes, stream);
  if (kWritten) Fill(block, 1, stream);
  Drop(block);
  const Model model = Load(stream, 3);
  model.Run();
  Await(scratch, stream, [] { return HostBytes() <= 4 * kMiB; });
  RunAndPrint(model);
  Measure("host", HostBytes());
}

// Each stream has its own cache, so these come to twice the card. Only a quarter is ever live.
void DroppedActivations() {
  const Model model(NewStream(), 0);
  const std::array streams{NewStream(), NewStream(), NewStream(), NewStream()};
  Ok(cudaDeviceSynchronize());
  const auto step = [&] {
    for (cudaStream_t stream : streams) {
      const Buffer first = NewTensor(10 * kMiB, 1, stream);
      const Buffer second = NewTensor(10 * kMiB, 2, stream);
      Stir(second, first, stream);
      Drop(first);
      HashAll(model.sum, second, stream);
      Drop(second);
      Ok(cudaStreamSynchronize(stream));
    }
  };
  step();
  MeasureSteps(6, step);
  Expect(Torch().Reserved() == 80 * kMiB);
  model.PrintEveryByte();
}

// No cached block suits the next, longer request, so the cache only grows.
void GrowingRequests() {
  cudaStream_t stream = NewStream();
  WarmUp(kModelBytes, stream);
  const Model model = Load(stream);
  std::uint64_t most = 0;
  for (std::size_t request = 0; request < 16; ++request) {
    const Buffer state = NewTensor(9 * kMiB + (request + 1) * kMiB - 8, request, stream);
    for (const Buffer weight : model.layers) Stir(state, weight, stream);
    model.Read(state);
    Drop(state);
    Ok(cudaStreamSynchronize(stream));
    most = std::max(most, HostBytes());
  }
  Expect(Torch().Reserved() > 2 * kModelBytes);
  Measure("host", most);
  model.PrintEveryByte();
}

// Loads a model, frees it, and loads another.
void GiveBack(auto load, auto release) {
  cudaStream_t stream = NewStream();
  const Buffer scratch = NewBuffer(4096, 1, stream);
  Ok(cudaDeviceSynchronize());
  const std::uint64_t device_at_start = Simulated("device_bytes");
  const auto device_kept = [&] {
    return std::max(Simulated("device_bytes"), device_at_start) - device_at_start;
  };
  const auto examined = [&] {
    const std::uint64_t before = Summary("examined_launches");
    for (int i = 0; i < 20; ++i) Stir(scratch, scratch, stream);
    return Summary("examined_launches") - before;
  };

  const Model first = load(stream);
  first.Run();
  Measure("host_when_loaded", HostBytes());
  Measure("examined_when_loaded", examined());
  first.PrintEveryByte();
  release(first);
  Await(scratch, stream,
        [&] { return device_kept() <= 8 * kMiB && HostBytes() <= 4 * kMiB && examined() == 0; });
  Measure("device_when_freed", device_kept());
  Measure("host_when_freed", HostBytes());
  Measure("counted_when_freed", Summary("device_bytes") + Summary("host_bytes"));
  Measure("examined_when_freed", examined());

  const Model second = load(stream);
  MeasureSteady(second);
  second.PrintEveryByte();
}

void AllocationsGivenBack() {
  GiveBack(
      [](cudaStream_t stream) {
        return Model(stream, 19, [=](Word seed) { return NewBuffer(8 * kMiB, seed, stream); });
      },
      [](const Model& model) { model.Free(); });
}

// A pool with a release threshold keeps its memory until it is trimmed.
template <bool kThreshold>
void PoolGivenBack() {
  NewStream();
  CUmemoryPool pool = nullptr;
  Ok(cuDeviceGetDefaultMemPool(&pool, 0));
  cuuint64_t threshold = UINT64_MAX;
  if (kThreshold) Ok(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold));
  GiveBack(
      [](cudaStream_t stream) {
        return Model(stream, 19, [=](Word seed) { return NewBufferAsync(8 * kMiB, seed, stream); });
      },
      [=](const Model& model) {
        for (const Buffer weight : model.layers) Ok(cudaFreeAsync(weight.data, model.stream));
        Ok(cudaDeviceSynchronize());
        Measure("held_after_a_wait", Summary("allocated_bytes"));
        if (kThreshold) Ok(cuMemPoolTrimTo(pool, 0));
      });
}

void TensorsGivenBack() {
  GiveBack(
      [](cudaStream_t stream) {
        WarmUp(kModelBytes, stream);
        return Load(stream);
      },
      [](const Model& model) {
        for (const Buffer weight : model.layers) Drop(weight);
        Torch().EmptyCache();
        Expect(Torch().Reserved() == 0);
        Ok(cudaFree(model.sum.data));
      });
}

// Reports of host tensors come before CUDA starts, and later with a live device tensor's address.
void Reports() {
  constexpr std::int64_t kBytes = 10 * kMiB;
  std::array<char, 64> host{};
  Torch().Report(host.data(), kBytes, c10::kCpu);
  const Model model(NewStream(), 0);
  const Buffer unreported = NewBuffer(kBytes, 1, model.stream);
  Torch().Report(unreported.data, kBytes, c10::kCpu);
  Measure("tensors_of_the_host", Summary("tensors"));
  const Buffer tensor = NewTensor(kBytes, 2, model.stream);
  Measure("tensors_of_the_device", Summary("tensors"));
  Ok(cudaDeviceSynchronize());
  for (void* address : std::array<void*, 3>{host.data(), unreported.data, tensor.data}) {
    Torch().Report(address, -kBytes, c10::kCpu);
  }
  Squeeze();
  for (const Buffer live : {unreported, tensor}) HashAll(model.sum, live, model.stream);
  model.PrintEveryByte();
  Finish();
  std::printf("heard %d of the device and %d others\n", static_cast<int>(Torch().Heard().cuda),
              static_cast<int>(Torch().Heard().others));
}

// The stand-in itself must carve and reuse as PyTorch does, or the other scenarios prove nothing.
void AllocatorRules() {
  simgpu::CachingAllocator& torch = Torch();
  cudaStream_t stream = NewStream();
  cudaStream_t side = NewStream();
  const auto make = [&](std::size_t bytes, cudaStream_t on) {
    return static_cast<char*>(torch.Allocate(bytes, on));
  };
  char* tiny = make(1, stream);
  Expect(make(kMiB, stream) == tiny + 512 && torch.Reserved() == 2 * kMiB);
  const std::array parts{make(6 * kMiB, stream), make(2 * kMiB, stream), make(3 * kMiB, stream),
                         make(2 * kMiB, stream)};
  Expect(parts[3] == parts[0] + 11 * kMiB && torch.Reserved() == 22 * kMiB);
  torch.Free(parts[0]);
  torch.Free(parts[2]);
  Expect(make(3 * kMiB, stream) == parts[2]);  // The best fit, not the first.
  torch.Free(parts[2]);
  torch.Free(parts[1]);
  char* other = make(11 * kMiB - 1, side);
  Expect(other != parts[0] && torch.Reserved() == 34 * kMiB);
  Expect(make(11 * kMiB, stream) == parts[0]);  // Three blocks have merged.

  Fill(BufferAt(AddressOf(parts[0]), 8), 1, side);
  torch.RecordStream(parts[0], side);
  torch.Free(parts[0]);
  Expect(make(11 * kMiB, stream) != parts[0]);
  Ok(cudaStreamSynchronize(side));
  Expect(make(11 * kMiB, stream) == parts[0]);

  torch.Free(other);
  torch.BeginPool(1, side);
  char* pooled = make(11 * kMiB, side);
  torch.Free(pooled);
  torch.EndPool(side);
  Expect(pooled != other && torch.Reserved() == 58 * kMiB);
  torch.EmptyCache();
  Expect(torch.Reserved() == 46 * kMiB);
  torch.ReleasePool(1);
  torch.EmptyCache();
  Expect(torch.Reserved() == 34 * kMiB);
  ExpectReportsPassedOn();
  std::printf("%d reports\n", static_cast<int>(torch.Heard().cuda));
}

}  // namespace
}  // namespace sample

int main(int argc, char** argv) {
  using namespace sample;  // NOLINT(google-build-using-namespace)
  return RunScenario(argc, argv,
                     {{"whole-warm-up", Loaded<kModelBytes>},
                      {"half-warm-up", Loaded<kModelBytes / 2>},
                      {"max-split-size", MaxSplitSize},
                      {"stray-words", StrayWords},
                      {"strided-copies", StridedCopies},
                      {"dropped-block", DroppedBlock<false>},
                      {"dropped-written-block", DroppedBlock<true>},
                      {"dropped-activations", DroppedActivations},
                      {"growing-requests", GrowingRequests},
                      {"allocations-given-back", AllocationsGivenBack},
                      {"pool-given-back", PoolGivenBack<false>},
                      {"trimmed-pool-given-back", PoolGivenBack<true>},
                      {"tensors-given-back", TensorsGivenBack},
                      {"reports", Reports},
                      {"allocator-rules", AllocatorRules}});
}
