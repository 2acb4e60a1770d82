// Uses the stand-in for JAX's plugin as JAX does. Its kernels are told no sizes.
#include <filesystem>

#include "shim/hooks/pjrt_abi.h"
#include "tests/programs/measures.h"
#include "tests/simgpu/xla/plugin.h"

namespace sample {
namespace {

namespace pjrt = forefetch::pjrt;
using pjrt::Slot;
using simgpu::Array;

constexpr std::size_t kWeight = 4 * kMiB;
constexpr std::size_t kActivation = kMiB;
constexpr std::size_t kLayers = 18;  // Half as much again as the card.

template <std::size_t kTo, std::size_t kFrom>
void Fusion(simgpu::Gpu& gpu, Word* to, Word* from) {
  kernels::Stir(gpu, {to, kTo / sizeof(Word)}, {from, kFrom / sizeof(Word)});
}

template <std::size_t kTo, std::size_t kFrom>
void Fuse(void* to, void* from, cudaStream_t stream) {
  Ok(simgpu::Launch<Fusion<kTo, kFrom>>("fusion", stream, static_cast<Word*>(to),
                                        static_cast<Word*>(from)));
}

// A library may be given an address inside an array, and read both ways.
void Around(simgpu::Gpu& gpu, Buffer to, Word* inside) {
  kernels::HashAll(gpu, to, BufferAt(AddressOf(inside) - (2 * kWeight), 3 * kWeight));
}

Buffer Whole(void* data, std::size_t size) { return BufferAt(AddressOf(data), size); }

class Client {
 public:
  explicit Client(const std::vector<std::pair<std::string_view, int>>& settings = {}) {
    const auto path = std::filesystem::canonical("/proc/self/exe").parent_path() /
                      "../sim/xla/xla_cuda_plugin.so";
    void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
    if (library == nullptr) simgpu::Fail("dlopen", dlerror());
    table_ = reinterpret_cast<const pjrt::Table* (*)()>(dlsym(library, "GetPjrtApi"))();
    allocator =
        reinterpret_cast<decltype(&simgpuXlaAllocator)>(dlsym(library, "simgpuXlaAllocator"))();
    std::vector<pjrt::Option> options;
    options.reserve(settings.size());
    for (const auto& [name, value] : settings)
      options.push_back(
          {{}, name.data(), name.size(), pjrt::Option::kInteger, {.integer = value}, 1});
    pjrt::ClientCreate create{.options = options.data(), .option_count = options.size()};
    Call(Slot::kClientCreate, &create);
    client_ = create.client;
    stream = NewStream();
    sum = NewBuffer(4096, 0, stream);
  }

  void* Allocate(std::size_t size) const {
    void* data = allocator->Allocate(size);
    if (data == nullptr) simgpu::Fail("allocate", "RESOURCE_EXHAUSTED");
    return data;
  }
  // Made on the device.
  Array* Random(std::size_t size, Word seed) const {
    auto* array = new Array{Allocate(size), size};
    Execute({}, [&] { Fill(Whole(array->data, size), seed, stream); });
    return array;
  }
  void Execute(const std::vector<Array*>& arguments, simgpu::Computation computation) const {
    const auto* list = reinterpret_cast<void* const*>(arguments.data());
    pjrt::Execute execute{{}, &computation, nullptr, &list, 1, arguments.size()};
    Call(Slot::kExecute, &execute);
  }
  void Tell(Slot slot, void* object) const {
    pjrt::Query<> query{.object = object};
    Call(slot, &query);
  }

  std::vector<Array*> Load(std::size_t layers = kLayers) const {
    std::vector<Array*> weights;
    weights.reserve(layers);
    for (Word seed = 0; seed < layers; ++seed) weights.push_back(Random(kWeight, seed));
    return weights;
  }
  void Layers(const std::vector<Array*>& weights, void* x) const {
    Fill(Whole(x, kActivation), 1, stream);
    for (Array* weight : weights) Fuse<kActivation, kWeight>(x, weight->data, stream);
    Fuse<4096, kActivation>(sum.data, x, stream);
  }
  void Forward(const std::vector<Array*>& weights) const {
    Execute(weights, [&] {
      void* x = Allocate(kActivation);
      Layers(weights, x);
      allocator->Free(x);
    });
    Ok(cudaStreamSynchronize(stream));
  }

  void Finish(const std::vector<Array*>& arrays) const {
    for (Array* array : arrays) {
      Execute({array}, [&] { HashAll(sum, Whole(array->data, array->size), stream); });
      Tell(Slot::kBufferDestroy, array);
    }
    Print(Download(sum, stream));
    Ok(cudaFree(sum.data));
    Tell(Slot::kClientDestroy, client_);
  }

  simgpu::XlaAllocator* allocator;
  cudaStream_t stream;
  Buffer sum;

 private:
  void Call(Slot slot, void* arguments) const {
    const auto* functions = reinterpret_cast<const pjrt::Function*>(table_ + 1);
    Expect(functions[static_cast<std::size_t>(slot)](arguments) == nullptr);
  }

  const pjrt::Table* table_;
  void* client_;
};

void MeasureSteady(auto step) {
  for (int i = 0; i < 14; ++i) step();
  MeasureSteps(4, step);
  Measure("streamed", Summary("streamed_bytes"));
  Measure("host", HostBytes());
}

void Infer(const Client& client, std::size_t layers = kLayers) {
  const std::vector<Array*> weights = client.Load(layers);
  MeasureSteady([&] { client.Forward(weights); });
  Measure("device", Summary("peak_device_bytes"));
  client.Finish(weights);
}

// Its scratch memory is the same each time, so the command buffer is made once.
void CommandBuffer() {
  const Client client;
  const std::vector<Array*> weights = client.Load();
  cudaGraphExec_t graph = nullptr;
  MeasureSteady([&] {
    client.Execute(weights, [&] {
      void* x = client.Allocate(kActivation);
      if (graph == nullptr) {
        graph = Capture(client.stream, cudaStreamCaptureModeThreadLocal, kLayers + 2,
                        [&] { client.Layers(weights, x); });
      }
      Ok(cudaGraphLaunch(graph, client.stream));
      client.allocator->Free(x);
    });
    Ok(cudaStreamSynchronize(client.stream));
  });
  Ok(cudaGraphExecDestroy(graph));
  client.Finish(weights);
}

// Arrays go in each way that they can, and one larger allocation takes the place of three.
void Reuse() {
  const Client client;
  std::vector<Array*> weights = client.Load(kLayers + 3);
  std::vector<Array*> stale;
  for (int way = 0; way < 3; ++way) {
    for (int i = 0; i < 6; ++i) client.Forward(weights);
    const std::vector<Array*> going(weights.begin() + (2 * way), weights.begin() + (2 * way) + 3);
    std::erase_if(weights, [&](Array* each) { return std::ranges::count(going, each) > 0; });
    for (Array* array : going) {
      if (way < 2) client.Tell(way == 0 ? Slot::kBufferDestroy : Slot::kBufferDelete, array);
      if (way > 0) stale.push_back(array);
      if (way < 2) continue;
      client.Execute({array}, [&] {
        array->deleted = true;
        client.allocator->Free(array->data);
      });
    }
    void* large = client.Allocate(3 * kWeight);
    client.Tell(Slot::kDeviceClearMemoryStats, nullptr);
    client.Execute({}, [&] { Fill(Whole(large, 3 * kWeight), way, client.stream); });
    for (int i = 0; i < 3; ++i) client.Forward(weights);
    client.Execute({}, [&] {
      Ok(simgpu::Launch<Around>("around", client.stream, client.sum,
                                static_cast<Word*>(large) + (2 * kWeight / sizeof(Word))));
    });
    client.allocator->Free(large);
    for (Word seed = 0; seed < 3; ++seed) weights.push_back(client.Random(kWeight, seed));
  }
  for (Array* array : stale) client.Tell(Slot::kBufferDestroy, array);
  client.Finish(weights);
}

// Kernels are given parts of one large scratch buffer, which is the last in the pool.
void LargeScratch() {
  const Client client;
  const std::vector<Array*> weights = client.Load(2);
  client.Execute(weights, [&] {
    auto* scratch = static_cast<char*>(client.Allocate(3 * kWeight));
    for (std::size_t at = 0; at < 3 * kWeight; at += kActivation)
      client.Layers(weights, scratch + at);
    client.allocator->Free(scratch);
  });
  Measure("device", Summary("peak_device_bytes"));
  client.Finish(weights);
}

// An argument is another library's memory, which the allocator's statistics leave out.
void Borrowed() {
  const Client client;
  const Buffer lent = NewBuffer(3 * kWeight, 5, client.stream);
  Array borrowed{lent.data, lent.bytes()};
  const std::vector<Array*> weights = client.Load();
  std::vector<Array*> arguments = weights;
  arguments.push_back(&borrowed);
  client.Execute(arguments, [&] {
    void* result = client.Allocate(3 * kWeight);
    Fill(Whole(result, 3 * kWeight), 1, client.stream);
    Fuse<3 * kWeight, 3 * kWeight>(result, lent.data, client.stream);
    Fuse<4096, 3 * kWeight>(client.sum.data, result, client.stream);
    client.allocator->Free(result);
  });
  client.Forward(weights);
  client.Finish(weights);
}

void NotReady() {
  const Client client;
  const std::vector<Array*> weights = client.Load();
  weights[5]->ready = false;
  for (int i = 0; i < 8; ++i) client.Forward(weights);
  client.Finish(weights);
}

// It is larger than anything in the pool, and no statistics count it.
void Constant() {
  const Client client;
  void* constant = client.allocator->AllocateConstant(3 * kWeight);
  const std::vector<Array*> weights = client.Load();
  client.Execute({}, [&] { Fill(Whole(constant, 3 * kWeight), 7, client.stream); });
  for (int i = 0; i < 8; ++i) {
    client.Forward(weights);
    client.Execute({}, [&] { Fuse<4096, 3 * kWeight>(client.sum.data, constant, client.stream); });
  }
  client.Finish(weights);
}

}  // namespace
}  // namespace sample

int main(int argc, char** argv) {
  using sample::Client;
  return sample::RunScenario(
      argc, argv,
      {{"preallocated", [] { Infer(Client()); }},
       {"growing", [] { Infer(Client({std::pair("preallocate", 0)})); }},
       {"older-release", [] { Infer(Client({std::pair("map", 0)})); }},
       {"fits", [] { Infer(Client(), 3); }},
       {"several-nodes", [] { Infer(Client({std::pair("num_nodes", 2)}), 7); }},
       {"command-buffer", sample::CommandBuffer},
       {"reuse", sample::Reuse},
       {"large-scratch", sample::LargeScratch},
       {"borrowed", sample::Borrowed},
       {"not-ready", sample::NotReady},
       {"constant", sample::Constant}});
}
