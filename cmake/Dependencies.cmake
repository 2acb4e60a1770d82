# abseil and mimalloc are built from source, hidden and position-independent, because the preloaded
# library may neither depend on them nor clash with a host program's own copies.

forefetch_obtain(abseil_source PACKAGE abseil VERSION 20220623.1
  PACKAGE_SHA256 abfe2897f3a30edaa74bc34365afe3c2a3cd012091a97dc7e008f7016adcd5fe
  URL https://github.com/abseil/abseil-cpp/archive/refs/tags/20220623.1.tar.gz
  URL_SHA256 91ac87d30cc6d79f9ab974c51874a704de9c2647c40f6932597329a282217ba8
  PATCH ${CMAKE_CURRENT_LIST_DIR}/patches/abseil-hash-table-size.patch)
forefetch_obtain(mimalloc_source PACKAGE mimalloc VERSION 2.0.9
  PACKAGE_SHA256 cbc9d207ff105ad1f0cb739c378076143a6452b8d0624309cea0abfb040e972b
  URL https://github.com/microsoft/mimalloc/archive/refs/tags/v2.0.9.tar.gz
  URL_SHA256 4a29edae32a914a706715e2ac8e7e4109e25353212edeed0888f4e3e15db5850)

function(_forefetch_add_abseil)
  set(CMAKE_CXX_VISIBILITY_PRESET hidden)
  set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
  set(CMAKE_POLICY_VERSION_MINIMUM 3.10)
  set(ABSL_PROPAGATE_CXX_STD ON CACHE BOOL "" FORCE)
  # Newer standard libraries no longer supply <cstdint> where this release assumes it.
  string(APPEND CMAKE_CXX_FLAGS " -w -include cstdint")
  # One translation unit a library halves the time. These files reuse a neighbour's private names.
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
  add_subdirectory(${abseil_source} ${PROJECT_BINARY_DIR}/abseil EXCLUDE_FROM_ALL)
  set(apart strings/numbers.cc time/time.cc time/internal/cctz/src/time_zone_posix.cc)
  list(TRANSFORM apart PREPEND ${abseil_source}/absl/)
  set_source_files_properties(${apart} TARGET_DIRECTORY absl_strings absl_time
                              PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()
_forefetch_add_abseil()

add_library(abseil INTERFACE)
target_include_directories(abseil SYSTEM INTERFACE ${abseil_source})
target_link_libraries(abseil INTERFACE
  absl::btree absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::function_ref
  absl::inlined_vector absl::node_hash_map absl::statusor absl::str_format absl::strings
  absl::synchronization absl::throw_delegate absl::time)

add_library(mimalloc STATIC EXCLUDE_FROM_ALL ${mimalloc_source}/src/static.c)
target_include_directories(mimalloc SYSTEM PUBLIC ${mimalloc_source}/include)
target_compile_options(mimalloc PRIVATE -w -fvisibility=hidden)
# Our threads and the hooks still allocate while the host program exits.
target_compile_definitions(mimalloc PRIVATE MI_SKIP_COLLECT_ON_EXIT)

# Header-only, and used by the command alone.
forefetch_obtain(cli11_source PACKAGE cli11 VERSION 2.1.2
  PACKAGE_SHA256 8143d20b688e98ccce8e24562d3b68e5f47c12e896c42c7ca8553dbde5bed55d
  URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.1.2.tar.gz
  URL_SHA256 26291377e892ba0e5b4972cdfd4a2ab3bf53af8dac1f4ea8fe0d1376b625c8cb)
forefetch_obtain(json_source PACKAGE nlohmann-json3 VERSION 3.11.2
  PACKAGE_SHA256 d69f9deb6a75e2580465c6c4c5111b89c4dc2fa94e3a85fcd2ffcd9a143d9273
  URL https://github.com/nlohmann/json/archive/refs/tags/v3.11.2.tar.gz
  URL_SHA256 d69f9deb6a75e2580465c6c4c5111b89c4dc2fa94e3a85fcd2ffcd9a143d9273)
add_library(cli11 INTERFACE)
target_include_directories(cli11 SYSTEM INTERFACE ${cli11_source}/include)
add_library(nlohmann_json INTERFACE)
target_include_directories(nlohmann_json SYSTEM INTERFACE ${json_source}/include)
