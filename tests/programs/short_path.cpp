// Loops like a decoder's, in which most kernels are given only small buffers.
#include "tests/programs/measures.h"
#include "tests/programs/scenario.h"

namespace sample {
namespace {

constexpr int kSmallKernels = 11;

// Returns how many of the launches took the short path.
std::uint64_t ShortOnes(auto launch) {
  const std::uint64_t before = Summary("short_launches");
  launch();
  return Summary("short_launches") - before;
}

void StirOften(const Model& model, Buffer with) {
  for (int i = 0; i < kSmallKernels; ++i) model.Read(with);
}

// Measures the steps that follow the learning.
void Decode(const Model& model, auto visit) {
  const Buffer small = NewBuffer(4096, 1, model.stream);
  const auto step = [&] {
    for (const Buffer layer : model.layers) {
      visit(layer);
      StirOften(model, small);
    }
    Ok(cudaStreamSynchronize(model.stream));
  };
  for (int i = 0; i < 14; ++i) step();
  const std::uint64_t misses = Summary("misses");
  Measure("short", ShortOnes([&] { MeasureSteps(4, step); }) / 4);
  Measure("misses", Summary("misses") - misses);
  model.PrintEveryByte();
}

void Decoder() {
  const Model model(NewStream());
  Decode(model, [&](Buffer layer) { model.Read(layer); });
}

// The last launch of a layer's grace follows a pointer to it.
void StoredPointers() {
  const Model model(NewStream());
  const Buffer table = NewBuffer(4096, 0, model.stream);
  std::uint64_t followed = 0;
  Decode(model, [&](Buffer layer) {
    Store(table, layer, model.stream);
    for (int i = 0; i < 2; ++i) Stir(model.sum.Part(0, 8), model.sum.Part(8, 8), model.stream);
    followed += ShortOnes([&] { Follow(model.sum, table, model.stream); });
  });
  Measure("followed", followed);
}

// The same kernel, with the same grid, is then given each thing that needs a closer look.
void OtherArguments() {
  const Model model(NewStream());
  void* host = nullptr;
  Ok(cudaMallocHost(&host, 4096));
  const auto give = [&](const char* name, CUdeviceptr word) {
    Measure(name, ShortOnes([&] {
              for (int i = 0; i < 64; ++i) Ignore(word, model.stream);
            }));
  };
  model.Run(1);
  const Buffer layer = model.layers.front();
  give("number", 7);
  give("stack", AddressOf(&host));
  give("layer", AddressOf(layer.data));
  give("before_layer", AddressOf(layer.data) - kMiB);
  give("after_layer", AddressOf(layer.data) + layer.bytes());
  give("pinned", AddressOf(host));
  Ok(cudaSetDevice(1));
  NewBuffer(4096, 0);
  Ok(cudaSetDevice(0));
  give("two_devices", 7);
  model.PrintEveryByte();
}

}  // namespace
}  // namespace sample

int main(int argc, char** argv) {
  using namespace sample;  // NOLINT(google-build-using-namespace)
  return RunScenario(argc, argv,
                     {{"decoder", Decoder},
                      {"stored-pointers", StoredPointers},
                      {"other-arguments", OtherArguments}});
}
