// NVIDIA's function types, completed with those that its headers hide or that CUDA 12.4 predates.
// The driver in use may be newer than the headers we were built with, and a copy that it can make
// must not go unseen. Where the headers have a type too, the compiler checks that the two agree.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstddef>

// NOLINTBEGIN(readability-identifier-naming): these are NVIDIA's names.
#if CUDA_VERSION < 12050
struct CUctxCreateParams;
#endif

#if CUDA_VERSION < 12080
struct CUmemcpyAttributes;
inline constexpr int CU_MEMCPY_OPERAND_TYPE_POINTER = 1;

struct CUmemcpy3DOperand {
  int type;
  struct {
    struct {
      CUdeviceptr ptr;
      std::size_t rowLength, layerHeight;
      CUmemLocation locHint;
    } ptr;
  } op;
};

struct CUDA_MEMCPY3D_BATCH_OP {
  CUmemcpy3DOperand src, dst;
  struct {
    std::size_t width, height, depth;
  } extent;
  int srcAccessOrder;
  unsigned flags;
};

struct CUmemDecompressParams {
  std::size_t srcNumBytes, dstNumBytes;
  cuuint32_t* dstActBytes;
  const void* src;
  void* dst;
  unsigned char rest[24];
};
#endif
static_assert(sizeof(CUDA_MEMCPY3D_BATCH_OP) == 112 && sizeof(CUmemDecompressParams) == 64);

using PFN_cuCtxCreate_v12050 = CUresult (*)(CUcontext*, CUctxCreateParams*, unsigned, CUdevice);
using PFN_cuCtxSynchronize_v13000 = CUresult (*)(CUcontext);
using PFN_cuCtxDestroy_v2000 = CUresult (*)(CUcontext);
using PFN_cuDevicePrimaryCtxRelease_v7000 = CUresult (*)(CUdevice);
using PFN_cuDevicePrimaryCtxReset_v7000 = CUresult (*)(CUdevice);
using PFN_cuStreamDestroy_v2000 = CUresult (*)(CUstream);
using PFN_cuStreamBeginCapture_v10000 = CUresult (*)(CUstream);
using PFN_cuGraphInstantiate_v10000 = CUresult (*)(CUgraphExec*, CUgraph, CUgraphNode*, char*,
                                                   std::size_t);
using PFN_cuGraphInstantiate_v11000 = PFN_cuGraphInstantiate_v10000;
using PFN_cuMemGetMemPool_v13000 = CUresult (*)(CUmemoryPool*, CUmemLocation*, CUmemAllocationType);
using PFN_cuMemGetDefaultMemPool_v13000 = PFN_cuMemGetMemPool_v13000;
using PFN_cuMemcpyBatchAsync_v12080 = CUresult (*)(CUdeviceptr*, CUdeviceptr*, std::size_t*,
                                                   std::size_t, CUmemcpyAttributes*, std::size_t*,
                                                   std::size_t, std::size_t*, CUstream);
using PFN_cuMemcpyBatchAsync_v13000 = CUresult (*)(CUdeviceptr*, CUdeviceptr*, std::size_t*,
                                                   std::size_t, CUmemcpyAttributes*, std::size_t*,
                                                   std::size_t, CUstream);
using PFN_cuMemcpy3DBatchAsync_v12080 = CUresult (*)(std::size_t, CUDA_MEMCPY3D_BATCH_OP*,
                                                     std::size_t*, unsigned long long, CUstream);
using PFN_cuMemcpy3DBatchAsync_v13000 = CUresult (*)(std::size_t, CUDA_MEMCPY3D_BATCH_OP*,
                                                     unsigned long long, CUstream);
using PFN_cuMemBatchDecompressAsync_v12060 = CUresult (*)(CUmemDecompressParams*, std::size_t,
                                                          unsigned, std::size_t*, CUstream);
// NOLINTEND(readability-identifier-naming)
