// One buffer holds a whole model, and is filled a tensor at a time.
#include "tests/programs/measures.h"

namespace sample {
namespace {

constexpr std::size_t kLayers = 24;  // Of 3 MiB: half as much again as the card.
constexpr std::size_t kTiny = 512;

// Its length is in its code.
void SweepFixed(simgpu::Gpu& gpu, Buffer to, Word* from) {
  kernels::Stir(gpu, to, {from, 6 * kMiB / sizeof(Word)});
}

void SweepTo(simgpu::Gpu& gpu, Buffer to, Word* from, Word* end) {
  kernels::Stir(gpu, to, {from, static_cast<std::size_t>(end - from)});
}

void Halo(simgpu::Gpu& gpu, Buffer to, Buffer from) {
  kernels::HashAll(gpu, to, {from.data - 4096, from.words + 8192});
}

struct Flat {
  // With a `piece`, tensors arrive in copies of that many bytes.
  explicit Flat(std::size_t piece = SIZE_MAX) {
    std::vector<std::size_t> sizes = {4096, kTiny};
    for (std::size_t i = 0; i < kLayers; ++i) sizes.insert(sizes.end(), {4096, kMiB, 2 * kMiB});
    sizes.push_back(5 * kMiB);
    std::size_t bytes = 0;
    for (const std::size_t size : sizes) bytes += size;
    void* memory = nullptr;
    Ok(cudaMalloc(&memory, bytes));
    all = BufferAt(AddressOf(memory), bytes);

    std::vector<Word> file(6 * kMiB / sizeof(Word));
    for (std::size_t i = 0; i < file.size(); ++i) file[i] = Mix(i + 1);
    std::size_t offset = 0;
    for (const std::size_t size : sizes) {
      const Buffer tensor = tensors.emplace_back(all.Part(offset, size / sizeof(Word)));
      for (std::size_t at = 0; at < size; at += std::min(piece, size)) {
        Upload(tensor.data + (at / sizeof(Word)), &file[tensors.size() + (at / sizeof(Word))],
               std::min(piece, size - at), stream);
      }
      offset += tensor.words;
    }
    Ok(cudaStreamSynchronize(stream));
    sum = NewBuffer(4096, 0, stream);
  }

  // Every layer is also given the one tiny tensor, by a kernel of its own.
  void Pass() const {
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (i != 1) Stir(sum, tensors[i], stream);
      if (i % 3 == 2) HashAll(sum, tensors[1], stream);
    }
  }
  void Run(int passes) const {
    for (int pass = 0; pass < passes; ++pass) {
      Pass();
      Ok(cudaStreamSynchronize(stream));
    }
  }
  Buffer From(std::size_t tensor) const {
    const auto first = static_cast<std::size_t>(tensors[tensor].data - all.data);
    return all.Part(first, all.words - first);
  }
  void Finish() const {
    for (const Buffer tensor : tensors) HashAll(sum, tensor, stream);
    Print(Download(sum, stream));
  }

  cudaStream_t stream = NewStream();
  Buffer all;
  Buffer sum;
  std::vector<Buffer> tensors;
};

void MeasureSteady(const Flat& flat, auto step) {
  for (int i = 0; i < 14; ++i) step();
  MeasureSteps(4, step);
  Measure("streamed", Summary("streamed_bytes"));
  flat.Finish();
}

void Steady(const Flat& flat) {
  MeasureSteady(flat, [&] { flat.Run(1); });
}

void Captured() {
  const Flat flat;
  cudaGraphExec_t graph =
      Capture(flat.stream, cudaStreamCaptureModeRelaxed, (4 * kLayers) + 3, [&] { flat.Pass(); });
  MeasureSteady(flat, [&] {
    Ok(cudaGraphLaunch(graph, flat.stream));
    Ok(cudaStreamSynchronize(flat.stream));
  });
}

// Once it streams, `sweep` reads past a tensor. Then it must come to stream again.
template <void (*kSweep)(const Flat&)>
void Late() {
  const Flat flat;
  flat.Run(6);
  Measure("prefetches_before", Summary("prefetches"));
  kSweep(flat);
  Steady(flat);
}

void FromBase(const Flat& flat) { Stir(flat.all, flat.all, flat.stream); }

void FromEachStart(const Flat& flat) {
  for (std::size_t i = 1; i < flat.tensors.size(); i += 5) {
    Stir(flat.sum, flat.From(i), flat.stream);
    flat.Run(1);
  }
}

void FromInside(const Flat& flat) {
  Stir(flat.sum, flat.From(3).Part(1000, 9 * kMiB / sizeof(Word)), flat.stream);
}

void PartOfTheWay(const Flat& flat) {
  for (const std::size_t tensor : {0, 1, 3, 4, 30}) {
    Stir(flat.sum, flat.From(tensor).Part(0, 1'234'567), flat.stream);
    flat.Run(2);
  }
}

// The same launch, from many starts, reads two layers.
void Windows(const Flat& flat) {
  for (std::size_t i = 3; i + 6 < flat.tensors.size(); i += 3)
    Stir(flat.sum, flat.From(i).Part(0, 2 * (3 * kMiB + 4096) / sizeof(Word)), flat.stream);
}

void WithoutALength(const Flat& flat) {
  for (std::size_t i = 3; i + 9 < flat.tensors.size(); i += 3)
    Ok(simgpu::Launch<SweepFixed>("fixed", flat.stream, flat.sum, flat.tensors[i].data));
}

void ToAnEnd(const Flat& flat) {
  const auto sweep = [&](Buffer range) {
    Ok(simgpu::Launch<SweepTo>("to", flat.stream, flat.sum, range.data, range.data + range.words));
  };
  for (int pass = 0; pass < 3; ++pass) {
    for (const Buffer tensor : flat.tensors) sweep(tensor);
  }
  sweep(flat.From(3));
}

void WithAHalo(const Flat& flat) {
  for (int pass = 0; pass < 3; ++pass) {
    for (std::size_t i = 4; i + 1 < flat.tensors.size(); i += 3)
      Ok(simgpu::Launch<Halo>("halo", flat.stream, flat.sum, flat.tensors[i]));
  }
}

// One upload takes the place of many, and is read whole.
void LaidOutAnew(const Flat& flat) {
  const Buffer merged = flat.From(3).Part(0, 9 * kMiB / sizeof(Word));
  const std::vector<Word> zeros(merged.words);
  Upload(merged.data, zeros.data(), merged.bytes(), flat.stream);
  Stir(flat.sum, merged, flat.stream);
  for (std::size_t i = 3; i < 12; ++i)
    Upload(flat.tensors[i].data, zeros.data(), flat.tensors[i].bytes(), flat.stream);
}

void OnlySweeps() {
  const Flat flat;
  for (int pass = 0; pass < 3; ++pass) {
    for (std::size_t i = 0; i < flat.tensors.size(); ++i) Stir(flat.sum, flat.From(i), flat.stream);
  }
  Print(Download(flat.sum, flat.stream));
}

// As an optimizer with flat parameters does.
void SweepInEveryPass() {
  const Flat flat;
  for (int pass = 0; pass < 24; ++pass) {
    if (pass == 12) Measure("prefetches_before", Summary("prefetches"));
    flat.Run(1);
    FromBase(flat);
  }
  Print(Download(flat.sum, flat.stream));
}

// An array that is uploaded a plane at a time, and kernels that are given one plane's start.
struct Planes {
  static constexpr std::size_t kCount = 18;
  static constexpr unsigned kRows = 1024;
  static constexpr unsigned kColumns = 512;
  static constexpr std::size_t kWords = std::size_t{kRows} * kColumns;

  Planes() {
    void* memory = nullptr;
    Ok(cudaMalloc(&memory, kCount * kWords * sizeof(Word)));
    base = static_cast<Word*>(memory);
    for (std::size_t i = 0; i < kCount; ++i) {
      const std::vector<Word> plane(kWords, Mix(i));
      Upload(base + (i * kWords), plane.data(), kWords * sizeof(Word), stream);
    }
    sum = NewBuffer(4096, 0, stream);
  }
  Planes(const Planes&) = delete;
  Planes& operator=(const Planes&) = delete;
  ~Planes() { Print(Download(sum, stream)); }

  template <auto kKernel>
  void Launch(const char* name, std::size_t plane, auto... numbers) const {
    Ok(simgpu::Launch<kKernel>(name, stream, sum, base + (plane * kWords), numbers...));
  }
  template <auto kKernel>
  void Walk(const char* name, std::size_t first, std::size_t end, auto... numbers) const {
    for (int pass = 0; pass < 8; ++pass) {
      for (std::size_t i = first; i < end; ++i) Launch<kKernel>(name, i, numbers...);
      Ok(cudaStreamSynchronize(stream));
    }
    Measure("prefetches_before", Summary("prefetches"));
  }

  cudaStream_t stream = NewStream();
  Word* base;
  Buffer sum;
};

template <std::size_t kBefore, std::size_t kPlanes>
void Block(simgpu::Gpu& gpu, Buffer to, Word* plane, unsigned rows, unsigned columns) {
  const std::size_t words = std::size_t{rows} * columns;
  kernels::Stir(gpu, to, {plane - (kBefore * words), kPlanes * words});
}

void Strided(simgpu::Gpu& gpu, Buffer to, Word* first, std::size_t count, std::size_t stride) {
  kernels::Stir(gpu, to, {first, ((count - 1) * stride) + 1});
}

void Stencil() {
  Planes().Walk<Block<1, 3>>("stencil", 1, Planes::kCount - 1, Planes::kRows, Planes::kColumns);
}

void Frames() {
  Planes().Walk<Block<0, 3>>("frames", 0, Planes::kCount - 2, Planes::kRows, Planes::kColumns);
}

void LargerBothWays() {
  const Planes planes;
  planes.Walk<Block<0, 1>>("block", 0, Planes::kCount, Planes::kRows, Planes::kColumns);
  planes.Launch<Block<0, 1>>("block", 0, 4 * Planes::kRows + 4, 4 * Planes::kColumns + 2);
}

void AnotherInstance() {
  const Planes planes;
  planes.Walk<Block<0, 1>>("_Z5blockILm1EEvPmjj", 0, Planes::kCount, Planes::kRows,
                           Planes::kColumns);
  planes.Launch<Block<0, Planes::kCount>>("_Z5blockILm18EEvPmjj", 0, Planes::kRows,
                                          Planes::kColumns);
}

void Diagonal() {
  const Planes planes;
  planes.Walk<Strided>("strided", 0, Planes::kCount, Planes::kWords, std::size_t{1});
  planes.Launch<Strided>("strided", 0, Planes::kCount - 1, Planes::kWords + 1);
}

}  // namespace
}  // namespace sample

int main(int argc, char** argv) {
  using sample::Late;
  return sample::RunScenario(argc, argv,
                             {{"whole-tensors", [] { Steady(sample::Flat()); }},
                              {"in-pieces", [] { Steady(sample::Flat(sample::kMiB / 4)); }},
                              {"captured", sample::Captured},
                              {"from-base", Late<sample::FromBase>},
                              {"from-each-start", Late<sample::FromEachStart>},
                              {"from-inside", Late<sample::FromInside>},
                              {"part-of-the-way", Late<sample::PartOfTheWay>},
                              {"windows", Late<sample::Windows>},
                              {"without-a-length", Late<sample::WithoutALength>},
                              {"to-an-end", Late<sample::ToAnEnd>},
                              {"with-a-halo", Late<sample::WithAHalo>},
                              {"laid-out-anew", Late<sample::LaidOutAnew>},
                              {"stencil", sample::Stencil},
                              {"frames", sample::Frames},
                              {"larger-both-ways", sample::LargerBothWays},
                              {"another-instance", sample::AnotherInstance},
                              {"diagonal", sample::Diagonal},
                              {"only-sweeps", sample::OnlySweeps},
                              {"sweep-in-every-pass", sample::SweepInEveryPass}});
}
