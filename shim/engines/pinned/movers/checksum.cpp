#include "shim/engines/pinned/movers/checksum.h"

#include <sys/random.h>

#include <algorithm>
#include <bit>

#include "base/log.h"

namespace forefetch::pinned {
namespace {

// One launch covers many chunks: beside a persistent GEMM, each launch waits for the GEMM to end.
constexpr std::size_t kPiecesPerLaunch = 32;
constexpr unsigned kThreads = 256;
constexpr unsigned kBlocksPerPiece = 256;
constexpr Bytes kWordBytes = 16;
constexpr Bytes kSumsBytes = 512;
static_assert((Checksummer::kSlots + 1) * sizeof(Digest) <= kSumsBytes);

struct Piece {
  CUdeviceptr data;
  std::uint64_t words;
  std::uint64_t first_word;
};

// Each 16-byte word goes through a bijection keyed by the secret and by the word's position, and
// the results are added up. A change to one word therefore always shows, and changes to several
// cancel only by a 128-bit coincidence. blockIdx.y picks the piece. PTX, so that building needs no
// nvcc.
constexpr const char* kPtx = R"(
.version 7.0
.target sm_60
.address_size 64
.visible .entry forefetch_checksum(.param .align 8 .b8 pieces[768], .param .u64 key0,
                                   .param .u64 key1, .param .u64 out) {
  .reg .pred p;
  .reg .b32 r, n, lo, hi, lane;
  .reg .b64 piece, data, words, first, k0, k1, i, stride, at, x, y, t, sum0, sum1;
  mov.u64 piece, pieces;
  mov.u32 r, %ctaid.y;
  mad.wide.u32 piece, r, 24, piece;
  ld.param.u64 data, [piece];
  ld.param.u64 words, [piece+8];
  ld.param.u64 first, [piece+16];
  ld.param.u64 k0, [key0];
  ld.param.u64 k1, [key1];
  mov.u32 n, %ntid.x;
  mov.u32 r, %nctaid.x;
  mul.wide.u32 stride, r, n;
  mov.u32 r, %tid.x;
  cvt.u64.u32 i, r;
  mov.u32 r, %ctaid.x;
  mad.wide.u32 i, r, n, i;
  mov.u64 sum0, 0;
  mov.u64 sum1, 0;
next_word:
  setp.ge.u64 p, i, words;
  @p bra reduce;
  mad.lo.u64 at, i, 16, data;
  ld.global.cs.v2.u64 {x, y}, [at];
  add.u64 at, first, i;
  mad.lo.u64 x, at, k0, x;
  mad.lo.u64 y, at, k1, y;
  xor.b64 x, x, k1;
  xor.b64 y, y, k0;
  shr.u64 t, x, 32;  xor.b64 x, x, t;  mad.lo.u64 x, x, 0xbf58476d1ce4e5b9, y;
  shr.u64 t, x, 32;  xor.b64 x, x, t;  mad.lo.u64 y, x, 0x94d049bb133111eb, y;
  shr.u64 t, y, 32;  xor.b64 y, y, t;  mad.lo.u64 x, y, 0x9e3779b97f4a7c15, x;
  shr.u64 t, x, 32;  xor.b64 x, x, t;  mad.lo.u64 y, x, 0xd6e8feb86659fd93, y;
  shr.u64 t, y, 32;  xor.b64 y, y, t;
  add.u64 sum0, sum0, x;
  add.u64 sum1, sum1, y;
  add.u64 i, i, stride;
  bra next_word;
reduce:
  mov.u32 lane, 16;
next_lane:
  mov.b64 {lo, hi}, sum0;
  shfl.sync.bfly.b32 lo, lo, lane, 31, -1;
  shfl.sync.bfly.b32 hi, hi, lane, 31, -1;
  mov.b64 t, {lo, hi};
  add.u64 sum0, sum0, t;
  mov.b64 {lo, hi}, sum1;
  shfl.sync.bfly.b32 lo, lo, lane, 31, -1;
  shfl.sync.bfly.b32 hi, hi, lane, 31, -1;
  mov.b64 t, {lo, hi};
  add.u64 sum1, sum1, t;
  shr.u32 lane, lane, 1;
  setp.ne.u32 p, lane, 0;
  @p bra next_lane;
  mov.u32 lane, %laneid;
  setp.eq.u32 p, lane, 0;
  ld.param.u64 at, [out];
  @p red.global.add.u64 [at], sum0;
  @p red.global.add.u64 [at+8], sum1;
  ret;
}
)";
static_assert(sizeof(Piece) == 24 && sizeof(Piece) * kPiecesPerLaunch == 768);

}  // namespace

Bytes Checksummer::StagingBytes(Bytes gpu_budget) {
  return std::clamp(std::bit_floor(gpu_budget / 256), KiB(256), MiB(32));
}

Checksummer::Checksummer(Bytes staging_bytes) : staging_bytes_(staging_bytes) {
  const Driver& cuda = Cuda();
  void* results = nullptr;
  CUfunction kernel = nullptr;
  const bool ready =
      stream_ && getrandom(key_.data(), sizeof key_, 0) == sizeof key_ &&
      cuda.ModuleLoadData(&module_, kPtx) == CUDA_SUCCESS &&
      cuda.ModuleGetFunction(&kernel, module_, "forefetch_checksum") == CUDA_SUCCESS &&
      cuda.MemAlloc(&sums_, kSumsBytes + staging_bytes) == CUDA_SUCCESS &&
      cuda.MemHostAlloc(&results, kSumsBytes, 0) == CUDA_SUCCESS;
  if (!ready) {
    FOREFETCH_WARN_ONCE("cannot load the checksum kernel; unchanged data will be written back too");
    return;
  }
  for (std::uint64_t& word : key_)
    word |= 1U;  // Odd, so that no two positions get the same offset.
  results_ = static_cast<Digest*>(results);
  kernel_ = kernel;
}

Checksummer::~Checksummer() {
  if (results_ != nullptr) Cuda().MemFreeHost(results_);
  if (sums_ != 0) Cuda().MemFree(sums_);
  if (module_ != nullptr) Cuda().ModuleUnload(module_);
}

CUresult Checksummer::Add(std::span<const Chunk> chunks, Bytes offset, std::size_t slot,
                          CUstream stream) {
  CUdeviceptr sum = SumAt(slot);
  CUresult result = CUDA_SUCCESS;
  std::uint64_t words = offset / kWordBytes;
  while (!chunks.empty() && result == CUDA_SUCCESS) {
    std::array<Piece, kPiecesPerLaunch> pieces{};
    const std::size_t count = std::min(chunks.size(), pieces.size());
    for (std::size_t i = 0; i < count; ++i) {
      pieces.at(i) = {chunks[i].alias, chunks[i].size / kWordBytes, words};
      words += pieces.at(i).words;
    }
    std::array<void*, 4> parameters = {&pieces, key_.data(), &key_[1], &sum};
    result = Cuda().LaunchKernel(kernel_, kBlocksPerPiece, count, 1, kThreads, 1, 1, 0, stream,
                                 parameters.data(), nullptr);
    chunks = chunks.subspan(count);
  }
  return result;
}

std::optional<Checksummer::Pending> Checksummer::Sum(std::size_t slot, CUstream stream,
                                                     absl::FunctionRef<CUresult()> add) {
  if (kernel_ == nullptr ||
      Cuda().MemsetD8Async(SumAt(slot), 0, sizeof(Digest), stream) != CUDA_SUCCESS ||
      add() != CUDA_SUCCESS ||
      Cuda().MemcpyDtoHAsync(&results_[slot], SumAt(slot), sizeof(Digest), stream) !=
          CUDA_SUCCESS) {
    return std::nullopt;
  }
  return Pending{Event::Record(stream), slot};
}

std::optional<Checksummer::Pending> Checksummer::Start(std::span<const Chunk> chunks) {
  const std::size_t slot = next_slot_++ % kSlots;
  return Sum(slot, stream_.get(), [&] { return Add(chunks, 0, slot, stream_.get()); });
}

std::optional<Checksummer::Pending> Checksummer::StartCopy(std::span<const Chunk> to,
                                                           std::span<const Chunk> from) {
  CUstream stream = copy_stream_.get();
  Bytes offset = 0;
  const auto relay = [&](CUdeviceptr target, CUdeviceptr source, Bytes size) {
    const Chunk staged{0, sums_ + kSumsBytes, size, false};
    CUresult result = Cuda().MemcpyAsync(staged.alias, source, size, stream);
    if (result == CUDA_SUCCESS) result = Add({&staged, 1}, offset, kCopySlot, stream);
    offset += size;
    return result == CUDA_SUCCESS ? Cuda().MemcpyAsync(target, staged.alias, size, stream) : result;
  };
  return Sum(kCopySlot, stream, [&] { return ForEachPiece(to, from, staging_bytes_, relay); });
}

}  // namespace forefetch::pinned
