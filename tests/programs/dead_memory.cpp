// Bytes that look dead and are not. Each scenario makes the card too small at the worst moment.
//
// simgpu runs nothing until something waits for it, so what a scenario has queued is still queued
// then. The variable LAYERS is the size of a model that runs first: with 0 a scenario starts on the
// fast path, and with 14 under a plan.
#include <thread>

#include "tests/programs/measures.h"
#include "tests/programs/tensors.h"

namespace sample {
namespace {

constexpr std::size_t kBytes = 10 * kMiB;  // The least that gets a segment to itself.

// A stream, and a sum that its kernels fold tensors into.
class Lane {
 public:
  explicit Lane(cudaStream_t on = NewStream()) : stream(on), sum_(NewBuffer(4096, 0, on)) {}

  Buffer Make(std::size_t bytes = kBytes) const {
    static Word seed = 0;
    return NewTensor(bytes, ++seed, stream);
  }
  void Hash(Buffer tensor) const { HashAll(sum_, tensor, stream); }
  // Behind enough other work that waiting for the stream's next few kernels is not enough.
  void HashLate(Buffer tensor) const {
    for (int i = 0; i < 24; ++i) Stir(sum_, sum_, stream);
    Hash(tensor);
  }
  void Wait() const { Ok(cudaStreamSynchronize(stream)); }
  // Whatever was put off runs first, a late discard too.
  void PrintSum(std::initializer_list<Buffer> tensors = {}) const {
    Ok(cudaDeviceSynchronize());
    for (const Buffer tensor : tensors) Hash(tensor);
    Ok(cudaDeviceSynchronize());
    Print(Download(sum_));
  }
  Buffer sum() const { return sum_; }

  cudaStream_t stream;

 private:
  Buffer sum_;
};

std::size_t Layers() {
  const char* layers = std::getenv("LAYERS");
  return layers == nullptr ? 0 : std::stoul(layers);
}

void FreedWhileQueued() {
  const Lane lane;
  const Buffer written = lane.Make();
  lane.Wait();
  const Buffer unwritten = lane.Make();
  const Buffer copied = lane.Make();
  lane.HashLate(written);
  lane.HashLate(unwritten);
  Ok(cudaMemcpyAsync(lane.sum().data + 1, copied.data + copied.words / 2, 2048, cudaMemcpyDefault,
                     lane.stream));
  for (const Buffer tensor : {written, unwritten, copied}) Drop(tensor);
  Squeeze();
  lane.PrintSum();
}

void ReusedAtOnce() {
  const Lane lane;
  const Buffer first = lane.Make(16 * kMiB);
  lane.Wait();
  lane.HashLate(first);
  Drop(first);
  const Buffer same = lane.Make(16 * kMiB);
  Squeeze();
  lane.Wait();
  // It is cut in two while its last reader waits, and put together again.
  lane.HashLate(same);
  Drop(same);
  const std::array halves{lane.Make(7 * kMiB + 512), lane.Make(8 * kMiB)};
  Squeeze();
  lane.Wait();
  for (const Buffer half : halves) lane.HashLate(half);
  for (const Buffer half : halves) Drop(half);
  // Now every stream has passed the frees, but the block has a new owner.
  Ok(cudaDeviceSynchronize());
  const Buffer last = lane.Make(16 * kMiB);
  lane.Wait();
  Squeeze();
  for (const Buffer tensor : {same, halves[0], last}) Expect(tensor.data == first.data);
  lane.PrintSum({last});
}

// The block's discard may be under way or over when it is handed out again.
void ReusedAfterDiscard() {
  const Lane lane;
  Buffer tensor = lane.Make(16 * kMiB);
  for (const std::size_t bytes : {14 * kMiB - 8, 3 * kMiB / 2}) {
    Drop(tensor);
    Ok(cudaDeviceSynchronize());
    Squeeze();
    const Word* old = std::exchange(tensor, lane.Make(bytes)).data;
    Expect(tensor.data == old);
    lane.Wait();
    lane.PrintSum({tensor});
  }
  Squeeze();
  lane.PrintSum({tensor});
}

// Readers wait in a stream of each kind. One of those streams is destroyed.
void UsedOnEveryKindOfStream() {
  const Lane home;
  const std::array readers{Lane(), Lane(nullptr), Lane(cudaStreamPerThread), Lane()};
  std::array<Buffer, 4> tensors;
  for (Buffer& tensor : tensors) tensor = home.Make(5 * kMiB);
  Ok(cudaDeviceSynchronize());
  for (std::size_t i = 0; i < readers.size(); ++i) readers[i].HashLate(tensors[i]);
  Ok(cudaStreamDestroy(readers.back().stream));
  Measure("examined_before_the_frees", Summary("examined_launches"));
  // The home stream allocates no more, so the program need not say who else reads.
  for (const Buffer tensor : tensors) Drop(tensor);
  Squeeze();
  for (const Lane& reader : readers) reader.PrintSum();
}

// The home stream is idle at the free, and goes on allocating.
void RecordedStream() {
  const Lane home;
  const Lane side;
  const Buffer tensor = home.Make();
  Order(home.stream, side.stream);
  side.HashLate(tensor);
  Torch().RecordStream(tensor.data, side.stream);
  home.Hash(tensor);
  home.Wait();
  Drop(tensor);
  const Buffer next = home.Make();
  home.Wait();
  Squeeze();
  side.PrintSum();
  const Buffer again = home.Make();
  Expect(again.data == tensor.data || next.data == tensor.data);
  Squeeze();
  home.PrintSum({next, again});
}

// The home stream waits for a side stream before each free. Another thread makes the frees.
void SideStreams() {
  const Lane home;
  const Lane side;
  const Buffer named = home.Make();
  const Buffer pointed_to = home.Make();
  const Buffer table = home.Make(4096);
  home.Wait();
  side.HashLate(named);
  Store(table, pointed_to, side.stream);
  Follow(side.sum(), table, side.stream);
  Order(side.stream, home.stream);
  std::jthread([&] {
    for (const Buffer tensor : {named, pointed_to, table}) Drop(tensor);
  }).join();
  Squeeze();
  side.PrintSum();
}

void ReusedByAnotherStream() {
  const Lane home;
  const Lane side;
  const Buffer first = home.Make();
  home.Wait();
  home.HashLate(first);
  Drop(first);
  // Only the side stream ever names the new tensor.
  const Buffer second = EmptyTensor(kBytes, home.stream);
  Expect(second.data == first.data);
  Order(home.stream, side.stream);
  Fill(second, 77, side.stream);
  side.Wait();
  Squeeze();
  home.PrintSum();
  side.PrintSum({second});

  // Through cudaFree and cudaMalloc, the same addresses may come back with no report at all.
  Drop(second);
  Torch().EmptyCache();
  const Buffer unreported = NewBuffer(kBytes, 78, side.stream);
  const Buffer third = side.Make();
  side.Wait();
  Squeeze();
  side.PrintSum({unreported, third});
}

// Replays report nothing, and use blocks that the allocator calls free.
void GraphPool() {
  constexpr int kPool = 1;
  const Lane lane;
  const Buffer input = lane.Make(5 * kMiB);
  const auto capture = [&](std::size_t nodes, auto body) {
    return Capture(lane.stream, cudaStreamCaptureModeGlobal, nodes, [&] {
      Torch().BeginPool(kPool, lane.stream);
      body();
      Torch().EndPool(lane.stream);
    });
  };
  lane.Hash(input);
  lane.Wait();
  Buffer saved;
  cudaGraphExec_t forward = capture(4, [&] {
    const Buffer scratch = lane.Make(4 * kMiB);
    Stir(scratch, input, lane.stream);
    saved = lane.Make(6 * kMiB);
    Stir(saved, scratch, lane.stream);
    Drop(scratch);
  });
  cudaGraphExec_t backward = capture(2, [&] {
    lane.Hash(saved);
    lane.Hash(input);
    Drop(saved);
  });
  Measure("examined_before_the_frees", Summary("examined_launches"));
  Drop(input);

  Ok(cudaGraphLaunch(forward, lane.stream));
  Ok(cudaDeviceSynchronize());
  Squeeze();
  Ok(cudaGraphLaunch(backward, lane.stream));
  Ok(cudaGraphLaunch(forward, lane.stream));
  Ok(cudaGraphLaunch(backward, lane.stream));
  // Launches outlive their graphs.
  Ok(cudaGraphExecDestroy(forward));
  Ok(cudaGraphExecDestroy(backward));
  Torch().ReleasePool(kPool);
  Squeeze();
  lane.PrintSum();
}

// Live and dead tensors alternate, and no boundary is a page's. Some live ones are too small to
// move.
void SharedPages() {
  const Lane lane;
  WarmUp(32 * kMiB, lane.stream);
  std::vector<Buffer> live;
  std::vector<Buffer> dead;
  for (const std::size_t kib : {4600, 1100, 2100, 1900}) {
    live.push_back(lane.Make(kib * 1024 + 8));
    dead.push_back(lane.Make(5 * kMiB + 520));
  }
  live.push_back(lane.Make(1200 * 1024));
  Expect(Torch().Reserved() == 32 * kMiB);
  for (const Buffer tensor : dead) Drop(tensor);
  Ok(cudaDeviceSynchronize());
  Squeeze();
  for (const Buffer tensor : live) lane.Hash(tensor);
  // The holes on both sides of these join up, and a new tensor lies across the join.
  Drop(live[1]);
  Drop(live[3]);
  const Buffer across = lane.Make(9 * kMiB + 8);
  Ok(cudaDeviceSynchronize());
  Squeeze();
  lane.PrintSum({live[0], live[2], live[4], across});
}

// The program writes to blocks that it has freed, and reads that back. No one else is given them.
void TouchedAfterFree() {
  const Lane lane;
  const Buffer source = NewBuffer(4 * kMiB, 9, lane.stream);
  const std::vector<Word> words(source.words, 0x1234);
  WarmUp(16 * kMiB, lane.stream);
  std::array<Buffer, 4> freed;
  const auto make_and_drop = [&] {
    for (Buffer& tensor : freed) tensor = lane.Make(4 * kMiB);
    for (const Buffer tensor : freed) Drop(tensor);
    Ok(cudaDeviceSynchronize());
  };
  const auto write = [&](int value) {
    Fill(freed[0], value, lane.stream);
    Ok(cudaMemsetAsync(freed[1].data, value, source.bytes(), lane.stream));
    Upload(freed[2].data, words.data(), source.bytes(), lane.stream);
    Ok(cudaMemcpyAsync(freed[3].data, source.data, source.bytes(), cudaMemcpyDefault, lane.stream));
  };
  make_and_drop();
  write(1);
  for (const Buffer tensor : freed) lane.HashLate(tensor);
  Squeeze();
  lane.PrintSum();
  // The fast path sees no uses, so it can promise only what was queued. Elsewhere the bytes last,
  // whether they were written before or after the blocks' room was wanted.
  if (Layers() == 0) return;
  for (const bool squeeze_first : {false, true}) {
    make_and_drop();
    if (squeeze_first) Squeeze();
    write(squeeze_first ? 3 : 2);
    Ok(cudaDeviceSynchronize());
    Squeeze();
    lane.PrintSum({freed[0], freed[1], freed[2], freed[3]});
  }
}

// Reports that no sound allocator makes. Each concerns an allocation of its own.
void OddReports() {
  const Lane lane;
  std::vector<Buffer> live;
  constexpr std::int64_t kM = kMiB;
  char* base = nullptr;
  const auto next_allocation = [&] { base = reinterpret_cast<char*>(Allocate(8 * kMiB)); };
  const auto report = [&](std::int64_t offset, std::int64_t size) {
    Torch().Report(base + offset, size, {c10::kCuda, 0});
  };
  const auto keep = [&](std::int64_t offset, std::int64_t size) {
    live.push_back(BufferAt(AddressOf(base + offset), size));
    Fill(live.back(), live.size(), lane.stream);
  };

  next_allocation();  // A free with no allocation reported.
  keep(0, 8 * kM);
  report(0, -8 * kM);

  next_allocation();  // A second free, after the range has gone to another tensor.
  report(0, 6 * kM);
  report(0, -6 * kM);
  report(2 * kM, 6 * kM);
  keep(2 * kM, 6 * kM);
  report(0, -6 * kM);

  next_allocation();  // Two overlap, and the older is freed.
  report(0, 6 * kM);
  report(2 * kM, 6 * kM);
  keep(2 * kM, 6 * kM);
  report(0, -6 * kM);

  next_allocation();  // Two overlap, and the newer is freed.
  report(0, 6 * kM);
  keep(0, 6 * kM);
  report(2 * kM, 6 * kM);
  report(2 * kM, -6 * kM);

  next_allocation();  // A free that is larger than its tensor, and takes in the next one.
  report(0, 4 * kM);
  report(4 * kM, 4 * kM);
  keep(4 * kM, 4 * kM);
  report(0, -8 * kM);

  next_allocation();  // A repeated report, empty ones, and frees from the middle.
  report(0, 8 * kM);
  keep(0, 8 * kM);
  report(0, 8 * kM);
  for (const std::int64_t offset : {0 * kM, 4 * kM}) report(offset, 0);
  for (const std::int64_t size : {-4 * kM, INT64_MIN}) report(4 * kM, size);

  next_allocation();  // One that reaches beyond its allocation, over a live tensor.
  report(4 * kM, 4 * kM);
  keep(4 * kM, 4 * kM);
  for (const std::int64_t size : {64 * kM, -64 * kM, INT64_MAX, -INT64_MAX}) report(0, size);

  // Addresses that are not the GPU's, or no longer.
  next_allocation();
  Ok(cudaFree(base));
  std::array<char, 8> host{};
  for (const CUdeviceptr address :
       {AddressOf(base), AddressOf(host.data()), CUdeviceptr{0}, ~CUdeviceptr{0} - 511}) {
    for (const std::int64_t size : {8 * kM, -8 * kM, -8 * kM}) {
      Torch().Report(BufferAt(address, 0).data, size, {c10::kCuda, 0});
    }
  }

  Ok(cudaDeviceSynchronize());
  Squeeze();
  for (const Buffer tensor : live) lane.PrintSum({tensor});
}

template <void (*kScenario)()>
void BesideModel() {
  const Model model(NewStream(), Layers());
  model.Run();
  kScenario();
  model.Run(1);
  Finish();
  model.PrintEveryByte();
}

}  // namespace
}  // namespace sample

int main(int argc, char** argv) {
  using namespace sample;  // NOLINT(google-build-using-namespace)
  return RunScenario(argc, argv,
                     {{"freed-while-queued", BesideModel<FreedWhileQueued>},
                      {"reused-at-once", BesideModel<ReusedAtOnce>},
                      {"reused-after-discard", BesideModel<ReusedAfterDiscard>},
                      {"every-kind-of-stream", BesideModel<UsedOnEveryKindOfStream>},
                      {"recorded-stream", BesideModel<RecordedStream>},
                      {"side-streams", BesideModel<SideStreams>},
                      {"reused-by-another-stream", BesideModel<ReusedByAnotherStream>},
                      {"graph-pool", BesideModel<GraphPool>},
                      {"shared-pages", BesideModel<SharedPages>},
                      {"touched-after-free", BesideModel<TouchedAfterFree>},
                      {"odd-reports", BesideModel<OddReports>}});
}
