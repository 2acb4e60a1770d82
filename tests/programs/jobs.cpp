// Whole jobs, from their first step: none of them runs one loop for long enough to lean on a plan.
#include <algorithm>
#include <numeric>
#include <random>

#include "tests/programs/measures.h"
#include "tests/programs/tensors.h"

namespace sample {
namespace {

// Two thirds of such a model fit the card of 160 MiB that the tests give it.
constexpr std::size_t kWeights = 54;
constexpr std::size_t kWeightBytes = 4 * kMiB;

// Reads the first `words` of the weight, once more for each 256 rows, as a matrix product does.
void Product(simgpu::Gpu& gpu, Buffer to, Buffer weight, std::size_t words, std::size_t rows) {
  gpu.SetRereads(1 + (static_cast<double>(rows) / 256));
  Word hash = 0;
  kernels::Sample<const Word>(gpu, weight.data, words, [&](Word word) { hash = Mix(hash + word); });
  gpu.SetRereads(1);
  kernels::Sample(gpu, to.data, to.words, [&](Word& word) { word = Mix(word + hash++); });
  // With 4,096 rows it takes about half as long as the link does for the same bytes.
  gpu.SetDuration(static_cast<std::int64_t>(2000 + (words / 375) + (words * rows / 56'000)));
}

struct Routing {
  Buffer experts;
  std::size_t words;
};

// Like PyTorch's grouped product: one kernel stores the pointers, and the next follows them.
void Route(simgpu::Gpu& gpu, Routing* table, Buffer /*state*/, Buffer experts, std::size_t words) {
  gpu.Write(table, 1).front() = {experts, words};
}
void GroupedProduct(simgpu::Gpu& gpu, const Routing* table, const Buffer* to, std::size_t rows) {
  const Routing routing = gpu.Read(table, 1).front();
  Product(gpu, gpu.Read(to, 1).front(), routing.experts, routing.words, rows);
}

void Flip(simgpu::Gpu& gpu, Buffer to, std::size_t word) {
  gpu.Write(to.data + word, 1).front() ^= 1U;
}

class Job {
 public:
  using Weights = std::vector<Buffer>;

  // By copies alone, as `model.to("cuda")` does.
  Weights Load(std::size_t count = kWeights, std::size_t bytes = kWeightBytes) {
    Weights weights;
    while (weights.size() < count) {
      const Buffer weight = BufferAt(AddressOf(Allocate(bytes)), bytes);
      file_.resize(weight.words);
      std::iota(file_.begin(), file_.end(), Mix(++uploads_));
      Ok(cudaMemcpy(weight.data, file_.data(), bytes, cudaMemcpyHostToDevice));
      weights.push_back(weight);
    }
    return weights;
  }

  Buffer State(std::size_t rows) const {
    return NewTensor(std::max<std::size_t>(rows * 1024, 4096), rows, stream_);
  }

  void Multiply(Buffer state, Buffer weight, std::size_t rows) const {
    Ok(simgpu::Launch<Product>("product", stream_, state, weight, weight.words, rows));
    Ok(simgpu::Launch<Flip>("activation", stream_, state, rows % 64));
  }

  void Finish(Buffer state) {
    HashAll(Sum(), state.Part(0, 64), stream_);
    Drop(state);
    Ok(cudaStreamSynchronize(stream_));
  }

  void Pass(std::span<const Buffer> weights, std::size_t rows, int steps = 1) {
    for (int step = 0; step < steps; ++step) {
      const Buffer state = State(rows);
      for (const Buffer weight : weights) Multiply(state, weight, rows);
      Finish(state);
    }
  }

  void Print(std::span<const Buffer> weights) {
    for (const Buffer weight : weights) HashAll(Sum(), weight, stream_);
    sample::Print(Download(Sum(), stream_));
  }

  cudaStream_t stream() const { return stream_; }

 private:
  // Made late, so that loading launches no kernel.
  Buffer Sum() {
    if (sum_.data == nullptr) sum_ = NewBuffer(4096, 0, stream_);
    return sum_;
  }

  cudaStream_t stream_ = NewStream();
  Buffer sum_;
  std::vector<Word> file_;
  Word uploads_ = 0;
};

// Measures all of `work`, under names that begin with `prefix`.
void MeasureJob(const std::string& prefix, auto work) {
  const auto read = [] {
    return std::array{std::pair{"to_gpu", Simulated("bytes_to_gpu")},
                      std::pair{"to_host", Simulated("bytes_to_host")},
                      std::pair{"far", Simulated("far_bytes")},
                      std::pair{"ns", Simulated("simulated_ns")},
                      std::pair{"prefetches", Summary("prefetches")},
                      std::pair{"misses", Summary("misses")},
                      std::pair{"drains", Summary("drains")},
                      std::pair{"plans", Summary("plans")}};
  };
  const auto before = read();
  work();
  const auto after = read();
  for (std::size_t i = 0; i < after.size(); ++i)
    Measure(prefix + after[i].first, after[i].second - before[i].second);
}

void FirstPass() {
  Job job;
  const Job::Weights model = job.Load();
  Measure("pinned_when_loaded", Simulated("pinned_bytes"));
  MeasureJob("", [&] { job.Pass(model, 4096); });
  job.Print(model);
}

void PromptsAndReplies() {
  Job job;
  const Job::Weights model = job.Load();
  MeasureJob("", [&] {
    for (const std::size_t rows : {1500, 2600, 4100}) {
      job.Pass(model, rows);
      job.Pass(model, 1, 4);
    }
  });
  job.Print(model);
}

// Either would fit alone.
void ModelsInTurn() {
  Job job;
  const std::array models{job.Load(kWeights / 2), job.Load(kWeights / 3, 6 * kMiB)};
  MeasureJob("", [&] {
    std::size_t turn = 0;
    for (const int steps : {3, 2, 4, 1, 2, 3}) job.Pass(models.at(turn++ % 2), 4096, steps);
  });
  for (const Job::Weights& model : models) job.Print(model);
}

void ModelForModel() {
  Job job;
  for (const Buffer weight : [&] {
         Job::Weights first = job.Load();
         job.Pass(first, 4096, 4);
         return first;
       }()) {
    Ok(cudaFree(weight.data));
  }
  const Job::Weights second = job.Load(kWeights * 2 / 3, 6 * kMiB);
  MeasureJob("", [&] { job.Pass(second, 4096, 2); });
  job.Print(second);
}

// Decoding cannot hide any transfer, so an idle model has to leave.
void IdleModel() {
  Job job;
  const std::array models{job.Load(kWeights / 2), job.Load(kWeights / 2)};
  job.Pass(models[1], 1, 5);
  MeasureJob("", [&] { job.Pass(models[1], 1, 4); });
  for (const Job::Weights& model : models) job.Print(model);
}

void RepeatedLayers() {
  constexpr std::size_t kLayer = 6;
  Job job;
  const Job::Weights model = job.Load();
  MeasureJob("", [&] {
    for (int step = 0; step < 2; ++step) {
      const Buffer state = job.State(2048);
      for (std::size_t first = 0; first < model.size(); first += kLayer) {
        for (std::size_t i = 0; i < 32 * kLayer; ++i)
          job.Multiply(state, model[first + (i % kLayer)], 2048);
      }
      job.Finish(state);
    }
  });
  job.Print(model);
}

// For a card of 384 MiB. A token reads a sixteenth of each layer's experts, and a prompt all.
void Experts() {
  Job job;
  const Job::Weights layers = job.Load(8, 64 * kMiB);
  const auto pass = [&](std::size_t rows) {
    const Buffer state = job.State(rows);
    for (const Buffer experts : layers) {
      const Buffer table = EmptyTensor(1024, job.stream());
      auto* routing = reinterpret_cast<Routing*>(table.data);
      const Buffer outputs = table.Part(64, 2);
      Store(outputs, state, job.stream());
      const std::size_t words = rows > 1 ? experts.words : experts.words / 16;
      Ok(simgpu::Launch<Route>("route", job.stream(), routing, state, experts, words));
      Ok(simgpu::Launch<GroupedProduct>("grouped", job.stream(), routing,
                                        reinterpret_cast<const Buffer*>(outputs.data), rows));
      Drop(table);
      for (int i = 0; i < 4; ++i) Stir(state.Part(0, 8), state.Part(8, 8), job.stream());
    }
    job.Finish(state);
  };
  for (const std::string turn : {"first_", "second_"}) {
    MeasureJob(turn + "prompt_", [&] { pass(turn == "first_" ? 4096 : 8192); });
    for (int token = 0; token < 24; ++token)
      MeasureJob(turn + "token" + std::to_string(token) + "_", [&] { pass(1); });
  }
  job.Print(layers);
}

// A quick encoder, four steps of a slow denoiser, and a decoder with large activations.
void Pipeline() {
  Job job;
  const Job::Weights encoder = job.Load(22);
  const Job::Weights denoiser = job.Load(30);
  for (int image = 0; image < 6; ++image) {
    MeasureJob("image" + std::to_string(image) + "_", [&] {
      job.Pass(encoder, 1);
      job.Pass(denoiser, 4096, 4);
      std::array<Buffer, 3> activations;
      for (Buffer& tensor : activations) tensor = NewTensor(12 * kMiB, 3, job.stream());
      for (const Buffer tensor : activations) Stir(activations[0], tensor, job.stream());
      for (const Buffer tensor : activations) job.Finish(tensor);
    });
  }
  job.Print(encoder);
  job.Print(denoiser);
}

// Weights are written, wait, and are read once more before they leave. Just before that read two
// words change, or one changes and changes back: an early copy may see either value.
void WritesDuringEarlyCopies() {
  Job job;
  const Job::Weights model = job.Load();
  std::mt19937 random(7);  // NOLINT(cert-msc*)
  const auto flip = [&](std::size_t weight, std::size_t word) {
    Ok(simgpu::Launch<Flip>("flip", job.stream(), model[weight % model.size()], word));
  };
  for (std::size_t step = 0; step < 8; ++step) {
    const Buffer state = job.State(4096);
    for (std::size_t i = 0; i < model.size(); ++i) {
      job.Multiply(state, model[i], 4096);
      flip(i + 9, 2 + step);
      flip(i + 1, 0);
      flip(i + 1, random() % 2);
    }
    job.Finish(state);
  }
  job.Print(model);
}

// A job whose memory grows by as much again as its overflow, once it is under way.
struct GrownJob : Job {
  GrownJob() {
    Pass(weights, 4096, 2);
    for (int step = 0; step < 3; ++step) {
      const Buffer state = State(4096);
      for (std::size_t i = 0; i < kWeights; ++i) {
        Multiply(state, weights[i], 4096);
        if (i % 9 == 0) weights.push_back(Load(1).front());
      }
      Finish(state);
    }
    Measure("pinned_when_grown", HostBytes());
  }

  Weights weights = Load();
};

// A graph that cannot be cut keeps all that it names mapped.
void GrowthThenGraph() {
  GrownJob job;
  const Buffer state = job.State(4096);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t instance = nullptr;
  Ok(cudaStreamBeginCapture(job.stream(), cudaStreamCaptureModeGlobal));
  for (const Buffer weight : job.weights) job.Multiply(state, weight, 1);
  Ok(cudaStreamEndCapture(job.stream(), &graph));
  Ok(cuGraphInstantiate(&instance, graph, CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH));
  Ok(cudaGraphLaunch(instance, job.stream()));
  job.Finish(state);
  job.Print(job.weights);
  Measure("pinned_at_end", HostBytes());
}

void GrowthThenFree() {
  GrownJob job;
  job.Print(job.weights);
  for (const Buffer weight : job.weights) Ok(cudaFree(weight.data));
  Measure("pinned_while_idle", HostBytes());
  const Buffer scratch = job.State(1);
  Await(scratch, job.stream(), [] { return HostBytes() <= kMiB; });
  Measure("pinned_at_end", HostBytes());
}

void AllocateUntilRefused() {
  void* block = nullptr;
  for (int i = 0; i < 64 && cudaGetLastError() == cudaSuccess; ++i) cudaMalloc(&block, 16 * kMiB);
}

void GrowthThenExhaustion() {
  GrownJob job;
  AllocateUntilRefused();
  job.Print(job.weights);
}

void GrowthThenExhaustionInACapture() {
  GrownJob job;
  cudaGraph_t graph = nullptr;
  Ok(cudaStreamBeginCapture(job.stream(), cudaStreamCaptureModeRelaxed));
  AllocateUntilRefused();
  Ok(cudaStreamEndCapture(job.stream(), &graph));
  job.Print(job.weights);
}

void GrowthThenExhaustionElsewhere() {
  GrownJob job;
  Ok(cudaSetDevice(1));
  AllocateUntilRefused();
  Measure("pinned_at_end", HostBytes());
  Ok(cudaSetDevice(0));
  job.Print(job.weights);
}

}  // namespace
}  // namespace sample

int main(int argc, char** argv) {
  using namespace sample;  // NOLINT(google-build-using-namespace)
  return RunScenario(argc, argv,
                     {{"first-pass", FirstPass},
                      {"prompts-and-replies", PromptsAndReplies},
                      {"models-in-turn", ModelsInTurn},
                      {"model-for-model", ModelForModel},
                      {"idle-model", IdleModel},
                      {"repeated-layers", RepeatedLayers},
                      {"experts", Experts},
                      {"pipeline", Pipeline},
                      {"growth-then-graph", GrowthThenGraph},
                      {"growth-then-exhaustion-in-a-capture", GrowthThenExhaustionInACapture},
                      {"growth-then-exhaustion-elsewhere", GrowthThenExhaustionElsewhere},
                      {"growth-then-free", GrowthThenFree},
                      {"growth-then-exhaustion", GrowthThenExhaustion},
                      {"writes-during-early-copies", WritesDuringEarlyCopies}});
}
