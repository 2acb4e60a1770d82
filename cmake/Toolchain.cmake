# Compiler settings for everything in the tree, bundled libraries included.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, RelWithDebInfo or Debug" FORCE)
endif()
foreach(language C CXX)
  string(REPLACE "-O3" "-O2" CMAKE_${language}_FLAGS_RELEASE "${CMAKE_${language}_FLAGS_RELEASE}")
endforeach()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
# -fPIC for programs too, so that they share precompiled headers with the libraries.
add_compile_options(-fPIC -ffunction-sections -fdata-sections)
find_package(Threads REQUIRED)

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Separate checkouts and build trees share results. Precompiled headers need the sloppiness.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1
    CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE_PROGRAM})
  set(CMAKE_C_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

if(FOREFETCH_SANITIZE STREQUAL "address")
  set(sanitizer_flags -fsanitize=address,undefined -fno-sanitize-recover=undefined)
elseif(FOREFETCH_SANITIZE STREQUAL "thread")
  set(sanitizer_flags -fsanitize=thread)
elseif(FOREFETCH_SANITIZE)
  message(FATAL_ERROR "FOREFETCH_SANITIZE is '${FOREFETCH_SANITIZE}'; use address or thread")
endif()
if(FOREFETCH_SANITIZE)
  add_compile_options(${sanitizer_flags} -O1 -g1 -fno-omit-frame-pointer)
  add_link_options(${sanitizer_flags})
endif()
