# Stand-ins for libcuda, cudart and CUPTI, and programs to run on them, all in build/sim/.
# Other folders may link simgpu_cuda, simgpu_cupti, simgpu_cudart or simgpu_cudart_static.

# Writes a "{VALUE, "NAME"}," line for each enumerator in `header` whose name starts with `prefix`.
# The name loses `strip`.
function(simgpu_enum_table output header prefix strip)
  file(STRINGS ${header} lines REGEX "^ *${prefix}[A-Za-z0-9_]+ *= *[0-9]+")
  string(REGEX MATCHALL "${prefix}[A-Za-z0-9_]+ *= *[0-9]+" entries "${lines}")
  list(TRANSFORM entries REPLACE "^${strip}([A-Za-z0-9_]+) *= *([0-9]+)" "{\\2, \"\\1\"},\n")
  string(JOIN "" table ${entries})
  file(CONFIGURE OUTPUT ${output} CONTENT "${table}")
endfunction()
simgpu_enum_table(simgpu_driver_errors.inc ${FOREFETCH_CUDA_INCLUDE}/cuda.h "CUDA_(ERROR|SUC)" "")
simgpu_enum_table(simgpu_cupti_errors.inc ${FOREFETCH_CUPTI_INCLUDE}/cupti_result.h "CUPTI_" "")
simgpu_enum_table(simgpu_cupti_callbacks.inc ${FOREFETCH_CUPTI_INCLUDE}/cupti_driver_cbid.h
                  "CUPTI_DRIVER_TRACE_CBID_cu" "CUPTI_DRIVER_TRACE_CBID_")

function(simgpu_configure target)
  forefetch_configure(${target})
  # Memory holds real bytes, so a debug build would crawl.
  target_compile_options(${target} PRIVATE -O2)
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(${target} PUBLIC cuda_headers PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  # As a RUNPATH it comes after LD_LIBRARY_PATH.
  set_target_properties(${target} PROPERTIES
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN"
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/sim
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/sim)
  target_link_options(${target} PRIVATE LINKER:--enable-new-dtags)
  add_dependencies(simgpu ${target})
endfunction()

function(simgpu_library target soname)
  add_library(${target} SHARED ${ARGN})
  simgpu_configure(${target})
  set_target_properties(${target} PROPERTIES PREFIX "" SUFFIX "" OUTPUT_NAME ${soname})
  target_link_options(${target} PRIVATE LINKER:-Bsymbolic LINKER:-z,nodelete
                      LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endfunction()

function(simgpu_program target runtime)
  list(TRANSFORM ARGN PREPEND programs/ OUTPUT_VARIABLE sources)
  add_executable(${target} ${sources})
  simgpu_configure(${target})
  target_link_libraries(${target} PRIVATE ${runtime})
  add_dependencies(${target} simgpu_cuda)
endfunction()

add_custom_target(simgpu)

add_library(codec_reference STATIC codec/reference.cpp)
forefetch_configure(codec_reference)
# Tests put gigabytes through it, and a sanitizer would take minutes over them.
target_compile_options(codec_reference PRIVATE -O3 -fno-sanitize=all)

file(GLOB driver_sources CONFIGURE_DEPENDS driver/*.cpp)
simgpu_library(simgpu_cuda libcuda.so.1 ${driver_sources})
target_link_libraries(simgpu_cuda PRIVATE codec_reference)
# Its files share their headers, so this builds it in half the time.
set_target_properties(simgpu_cuda PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 10
  UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")

simgpu_library(simgpu_cudart libcudart.so.${FOREFETCH_CUDA_MAJOR} cudart/cudart.cpp)
target_compile_definitions(simgpu_cudart PRIVATE SIMGPU_CUDART_SHARED)
add_library(simgpu_cudart_static STATIC cudart/cudart.cpp)
simgpu_configure(simgpu_cudart_static)

file(GLOB cupti_sources CONFIGURE_DEPENDS cupti/*.cpp)
simgpu_library(simgpu_cupti libcupti.so.${FOREFETCH_CUDA_MAJOR} ${cupti_sources})
target_link_libraries(simgpu_cupti PRIVATE simgpu_cuda)
# Beside a real driver it then fails to load, instead of failing at its first call.
target_link_options(simgpu_cupti PRIVATE LINKER:-z,now)

# PyTorch's allocator, in a folder of its own so that it never hides a real PyTorch's libraries.
foreach(name c10 c10_cuda)
  add_library(simgpu_${name} SHARED)
  simgpu_configure(simgpu_${name})
  set_target_properties(simgpu_${name} PROPERTIES OUTPUT_NAME ${name}
    INSTALL_RPATH "$ORIGIN;$ORIGIN/.." LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/sim/torch)
endforeach()
target_sources(simgpu_c10 PRIVATE torch/c10.cpp)
target_sources(simgpu_c10_cuda PRIVATE torch/allocator.cpp)
target_link_libraries(simgpu_c10_cuda PRIVATE simgpu_c10 simgpu_cudart)

# A stand-in for JAX's plugin, which forefetch knows by its name.
add_library(simgpu_xla SHARED xla/plugin.cpp)
simgpu_configure(simgpu_xla)
target_link_libraries(simgpu_xla PRIVATE simgpu_cuda)
set_target_properties(simgpu_xla PROPERTIES PREFIX "" OUTPUT_NAME xla_cuda_plugin
  INSTALL_RPATH "$ORIGIN/.." LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/sim/xla)

simgpu_program(layers simgpu_cudart layers.cpp)
simgpu_program(layers-static simgpu_cudart_static layers.cpp)
simgpu_program(chase simgpu_cudart chase.cpp)
simgpu_program(play simgpu_cudart play.cpp trace.cpp)

# These also run on a real GPU, so they have no path to simgpu and need no C++ runtime.
forefetch_executable(conformance sim programs/conformance.cpp programs/conformance_graphs.cpp
                     programs/conformance_probes.cpp)
forefetch_executable(forefetch-demo-model bin ${PROJECT_SOURCE_DIR}/tools/demo_model/main.cpp)
forefetch_executable(codec-check sim programs/codec_check.cpp)
target_link_libraries(codec-check PRIVATE forefetch_shim codec_reference)
foreach(target conformance codec-check forefetch-demo-model)
  forefetch_link_standalone(${target})
  target_compile_options(${target} PRIVATE -O2)
  target_link_libraries(${target} PRIVATE cuda_headers Threads::Threads ${CMAKE_DL_LIBS})
  add_dependencies(simgpu ${target})
endforeach()
