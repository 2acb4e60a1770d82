// Models whose weights pack, and what programs then do to them.
#include <cstdlib>
#include <thread>

#include "tests/programs/scenario.h"
#include "tests/programs/tensors.h"
#include "tests/programs/weights.h"

namespace sample {
namespace {

std::size_t Setting(const char* name, std::size_t usual) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::strtoul(text, nullptr, 10) : usual;
}

const std::size_t kWeightBytes = Setting("LAYER_MIB", 8) * kMiB;
const std::size_t kWeights = Setting("LAYERS", 18);
const std::size_t kKernelNs = Setting("KERNEL_US", 0) * 1000;

void Compute(simgpu::Gpu& gpu) { gpu.SetDuration(static_cast<std::int64_t>(kKernelNs)); }

struct Decoder : Model {
  explicit Decoder(simgpu::Dtype dtype = simgpu::Dtype::kBf16, cudaStream_t on = nullptr)
      : Model(on, kWeights, [&](Word seed) { return NewWeights(kWeightBytes, dtype, seed, on); }) {}
  explicit Decoder(Buffer (*make)(Word seed)) : Model(nullptr, kWeights, make) {}

  // A layer's weights are read by the first of its several launches.
  void Run(int steps = kStepsToLearn) const {
    for (int step = 0; step < steps; ++step) {
      for (const Buffer layer : layers) {
        Read(layer);
        Ok(simgpu::Launch<Compute>("compute", stream));
        for (int i = 0; i < 3; ++i) Ignore(0, stream);
      }
      Ok(cudaStreamSynchronize(stream));
    }
  }

  // Runs it until, under forefetch, packing has settled. Returns how much is then packed.
  std::uint64_t Settle() const {
    // On simgpu a kernel's time includes its wait for a late fetch, so it is first timed without.
    for (int i = 0; i < 6; ++i) {
      Read(layers.back());
      Ok(cudaStreamSynchronize(stream));
    }
    Run(static_cast<int>(Setting("STEPS", 10)));
    return Summary("packed_bytes");
  }
  void SettlePacked() const {
    Expect(Settle() > 0 || Summary("allocations") == 0 || Setting("FOREFETCH_NO_PACK", 0) != 0);
  }

  // On stderr, the simulated time and the traffic of a step.
  void Measure(const char* name) const {
    constexpr int kSteps = 4;
    const std::uint64_t ns = Simulated("simulated_ns");
    const std::uint64_t to_gpu = Simulated("bytes_to_gpu");
    const std::uint64_t to_host = Simulated("bytes_to_host");
    Run(kSteps);
    const auto each = [](const char* key, std::uint64_t before) {
      return static_cast<unsigned long long>((Simulated(key) - before) / kSteps);
    };
    std::fprintf(
        stderr,
        R"(%s {"ns": %llu, "to_gpu": %llu, "to_host": %llu, "on_card": %llu, "on_host": %llu, "pinned": %llu})"
        "\n",
        name, each("simulated_ns", ns), each("bytes_to_gpu", to_gpu),
        each("bytes_to_host", to_host),
        static_cast<unsigned long long>(Summary("packed_device_bytes")),
        static_cast<unsigned long long>(Summary("packed_host_bytes")),
        static_cast<unsigned long long>(Summary("host_bytes")));
  }
};

template <simgpu::Dtype kDtype>
void Steady() {
  const Decoder model(kDtype);
  model.Settle();
  model.Measure("steady");
  model.PrintEveryByte();
}

// One write to every layer, which a sample is unlikely to see.
void Merge() {
  const Decoder model;
  model.SettlePacked();
  for (const Buffer layer : model.layers) Fill(layer.Part(777, 1), 5);
  model.Run(4);
  model.Measure("merged");
  model.PrintEveryByte();
}

// The weights are replaced by an upload of another type, and then by noise.
void Reload() {
  const Decoder model;
  model.SettlePacked();
  std::vector<Word> host(kWeightBytes / sizeof(Word));
  for (const auto dtype : {simgpu::Dtype::kFp32, simgpu::Dtype::kNoise}) {
    simgpu::FillWithWeights(host, dtype, 99);
    for (const Buffer layer : model.layers) Upload(layer.data, host.data(), layer.bytes());
    model.Run(6);
    model.PrintEveryByte();
  }
  model.Run(6);
  model.Measure("noise");
}

void Train(const Decoder& model, int steps) {
  for (int step = 0; step < steps; ++step) {
    for (const Buffer layer : model.layers) {
      model.Read(layer);
      Stir(layer, model.sum);
    }
    Ok(cudaDeviceSynchronize());
  }
}

void Training() {
  const Decoder model;
  Train(model, 12);
  model.PrintEveryByte();
}

void FineTune() {
  const Decoder model;
  model.SettlePacked();
  Train(model, 8);
  Expect(Summary("packed_bytes") == 0);
  model.Run(24);
  model.Measure("after");
  model.PrintEveryByte();
}

void Copies() {
  const Decoder model;
  model.SettlePacked();
  const std::size_t count = model.layers.size();
  for (std::size_t i = 0; i < count; i += 5) {
    Print(Download(model.layers[i]));
    Ok(cudaMemcpy(model.layers[(i + 7) % count].data, model.layers[(i + 3) % count].data,
                  kWeightBytes / 2, cudaMemcpyDeviceToDevice));
    Ok(cudaMemset(model.layers[(i + 9) % count].data + 3, 0xA5, kMiB));
  }
  model.Run(3);
  model.PrintEveryByte();
}

// Their addresses escape, in an uploaded table.
void Table() {
  const Decoder model;
  model.SettlePacked();
  const Buffer table = NewBuffer(4096, 0);
  Upload(table.data, model.layers.data(), model.layers.size() * sizeof(Buffer));
  for (std::size_t i = 0; i < model.layers.size(); ++i) Follow(model.sum, table.Part(2 * i, 2));
  model.Run(2);
  model.PrintEveryByte();
}

void Graph() {
  const Decoder model(simgpu::Dtype::kBf16, NewStream());
  model.SettlePacked();
  cudaGraphExec_t graph =
      Capture(model.stream, cudaStreamCaptureModeGlobal, model.layers.size(), [&] {
        for (const Buffer layer : model.layers) model.Read(layer);
      });
  const std::uint64_t unpacked = Summary("bytes_unpacked");
  for (int i = 0; i < 2; ++i) Ok(cudaGraphLaunch(graph, model.stream));
  Expect(Summary("allocations") == 0 ||
         (Summary("bytes_unpacked") > unpacked && Summary("packed_bytes") > 0));
  Ok(cudaGraphExecDestroy(graph));
  model.Run(2);
  model.PrintEveryByte();
}

// Scratch memory grows into the room that packed copies have, in a new order of layers each time.
void Prompts() {
  const Decoder model;
  model.SettlePacked();
  std::vector<Buffer> scratch;
  for (std::size_t round = 1; round <= 3; ++round) {
    for (int i = 0; i < 2; ++i) scratch.push_back(NewBuffer(kWeightBytes, round));
    for (std::size_t i = 0; i < model.layers.size(); ++i) {
      const Buffer layer = model.layers[(i + round) % model.layers.size()];
      for (const Buffer buffer : scratch) Stir(buffer, layer);
    }
  }
  for (const Buffer buffer : scratch) {
    HashAll(model.sum, buffer);
    Ok(cudaFree(buffer.data));
  }
  model.Run();
  model.PrintEveryByte();
}

bool Malloc(int /*device*/) {
  void* memory = nullptr;
  return cudaMalloc(&memory, kWeightBytes) == cudaSuccess;
}

bool Create(int device) {
  CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED};
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  CUmemGenericAllocationHandle handle = 0;
  return cuMemCreate(&handle, kWeightBytes, &properties, 0) == CUDA_SUCCESS;
}

// Takes all that the budgets allow while weights are packed, and then spoils every weight.
template <bool (*Take)(int device)>
void Exhaust() {
  const Decoder model;
  model.SettlePacked();
  int devices = 0;
  Ok(cudaGetDeviceCount(&devices));
  Ok(cudaSetDevice(devices - 1));
  std::size_t count = 0;
  while (count < 48 && Take(devices - 1)) ++count;
  cudaGetLastError();
  Ok(cudaSetDevice(0));
  std::fprintf(stderr, "extra {\"count\": %zu}\n", count);
  for (const Buffer layer : model.layers) Fill(layer, 3);
  model.Run(3);
  model.PrintEveryByte();
}

// Half of it is freed, so the rest fits and launches go unexamined.
void Shrink() {
  Decoder model;
  model.SettlePacked();
  while (model.layers.size() > 5) {
    Ok(cudaFree(model.layers.back().data));
    model.layers.pop_back();
  }
  model.Run(4);
  model.Measure("fits");
  model.PrintEveryByte();
}

void Readers() {
  const Decoder model;
  model.SettlePacked();
  std::array<Word, 2> sums{};
  std::vector<std::jthread> threads;
  threads.reserve(sums.size());
  for (std::size_t thread = 0; thread < sums.size(); ++thread) {
    threads.emplace_back([&, thread] {
      cudaStream_t stream = NewStream();
      const Buffer sum = NewBuffer(4096, thread, stream);
      for (std::size_t i = 0; i < 3 * model.layers.size(); ++i)
        HashAll(sum, model.layers[(i + (7 * thread)) % model.layers.size()], stream);
      sums.at(thread) = Download(sum, stream);
    });
  }
  threads.clear();
  for (const Word sum : sums) Print(sum);
}

// PyTorch's allocator hands a packed weight's memory to other tensors.
void Tensors() {
  Decoder model(+[](Word seed) {
    const Buffer tensor = NewTensor(kWeightBytes + (3 * kMiB), seed, nullptr);
    FillWeights(tensor, simgpu::Dtype::kBf16, seed);
    return tensor;
  });
  model.SettlePacked();
  for (std::size_t i = 0; i < model.layers.size(); i += 2) {
    Drop(model.layers[i]);
    if (i % 4 == 0) model.Read(model.layers[1]);
    model.layers[i] = NewTensor(model.layers[i].bytes(), 100 + i, nullptr);
    if (i % 3 == 0) FillWeights(model.layers[i], simgpu::Dtype::kBf16, i);
  }
  model.Run(5);
  model.PrintEveryByte();
}

// Long enough for the host memory that packing has freed to be given back.
void Long() {
  const Decoder model;
  model.SettlePacked();
  model.Measure("early");
  for (int i = 0; i < 75'000; ++i) {
    Ignore(0);
    if (i % 64 == 0) Ok(cudaDeviceSynchronize());
  }
  model.Measure("late");
  model.PrintEveryByte();
}

// For failure injection: every call is tried again if it fails, and all is freed at the end.
void Tolerant() {
  const auto retry = [](auto call) {
    if (call() == cudaSuccess) return;
    cudaGetLastError();
    Ok(call());
  };
  const auto allocate = [&](std::size_t bytes, Word seed) {
    void* memory = nullptr;
    retry([&] { return cudaMalloc(&memory, bytes); });
    const Buffer buffer{static_cast<Word*>(memory), bytes / sizeof(Word)};
    retry([&] {
      return simgpu::Launch<kernels::FillWeights>("weights", nullptr, buffer, simgpu::Dtype::kBf16,
                                                  seed);
    });
    return buffer;
  };
  const Buffer sum = allocate(4096, 0);
  std::vector<Buffer> layers;
  for (Word seed = 1; seed <= kWeights; ++seed) layers.push_back(allocate(kWeightBytes, seed));
  const auto stir = [&](Buffer to, Buffer from) {
    retry([&] { return simgpu::Launch<kernels::Stir>("stir", nullptr, to, from); });
  };
  for (int i = 0; i < 6; ++i) stir(sum, layers.back());
  for (int step = 0; step < 7; ++step) {
    for (std::size_t i = 0; step == 5 && i < 4; ++i) stir(layers[i], sum);
    for (const Buffer layer : layers) {
      stir(sum, layer);
      for (int i = 0; i < 3; ++i) stir(sum.Part(0, 8), sum.Part(8, 8));
    }
    retry(cudaDeviceSynchronize);
  }
  // What is left fits, and is unpacked.
  for (; layers.size() > 4; layers.pop_back()) retry([&] { return cudaFree(layers.back().data); });
  for (const Buffer layer : layers)
    retry([&] { return simgpu::Launch<kernels::HashAll>("hash", nullptr, sum, layer); });
  Word word = 0;
  retry([&] { return cudaMemcpy(&word, sum.data, sizeof word, cudaMemcpyDeviceToHost); });
  Print(word);
  retry(cudaDeviceReset);
}

}  // namespace
}  // namespace sample

int main(int argc, char** argv) {
  using namespace sample;
  using simgpu::Dtype;
  return RunScenario(argc, argv,
                     {{"bf16", Steady<Dtype::kBf16>},
                      {"fp32", Steady<Dtype::kFp32>},
                      {"noise", Steady<Dtype::kNoise>},
                      {"merge", Merge},
                      {"reload", Reload},
                      {"training", Training},
                      {"fine-tune", FineTune},
                      {"copies", Copies},
                      {"table", Table},
                      {"graph", Graph},
                      {"prompts", Prompts},
                      {"exhaust", Exhaust<Malloc>},
                      {"exhaust-by-mapping", Exhaust<Create>},
                      {"shrink", Shrink},
                      {"readers", Readers},
                      {"tensors", Tensors},
                      {"long", Long},
                      {"tolerant", Tolerant}});
}
