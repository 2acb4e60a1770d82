cmake_minimum_required(VERSION 3.22)
project(forefetch VERSION 0.1.0 LANGUAGES C CXX)

option(FOREFETCH_MANAGED "Build the managed engine; OFF leaves out every managed-memory call" ON)
option(FOREFETCH_TESTS "Build the tests and the host benchmarks" ON)
option(FOREFETCH_FETCH_CUDA_HEADERS "Use the oldest supported CUDA headers, not the toolkit's" OFF)
option(FOREFETCH_WERROR "Treat warnings in forefetch's own code as errors" OFF)
set(FOREFETCH_SANITIZE "" CACHE STRING "address (which includes undefined) or thread")

include(cmake/Toolchain.cmake)
include(cmake/Sources.cmake)
include(cmake/CudaHeaders.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)
include(cmake/PrecompiledHeaders.cmake)

add_subdirectory(base)
add_subdirectory(tracer)
add_subdirectory(prefetch)
add_subdirectory(shim)
add_subdirectory(tools)
# Not only for tests: `forefetch demo` runs on it where there is no GPU.
add_subdirectory(tests/simgpu)

# What `forefetch demo` needs, with or without a GPU.
add_custom_target(product)
add_dependencies(product forefetch forefetch_library forefetch-demo-model simgpu_cuda simgpu_cupti)

include(cmake/Install.cmake)

if(FOREFETCH_TESTS)
  enable_testing()
  add_subdirectory(tests)
  if(NOT FOREFETCH_SANITIZE)
    add_subdirectory(bench/host)
  endif()
endif()
