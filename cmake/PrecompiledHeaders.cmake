# Parsing the standard library and abseil is half of an ordinary file's compile time, so it is done
# once. A file still includes what it uses: scripts/tidy reads it without these headers.

set(common_header_list
  <algorithm> <array> <atomic> <chrono> <cstdint> <cstdio> <cstdlib> <cstring> <deque> <functional>
  <map> <memory> <mutex> <optional> <set> <span> <string> <string_view> <thread> <tuple> <utility>
  <variant> <vector>
  <absl/container/btree_map.h> <absl/container/flat_hash_map.h> <absl/container/flat_hash_set.h>
  <absl/container/inlined_vector.h> <absl/functional/function_ref.h> <absl/status/statusor.h>
  <absl/strings/str_cat.h> <absl/strings/str_format.h> <absl/strings/str_split.h>
  <absl/synchronization/mutex.h>)

# Defines `name`: the common headers and any further HEADERS, compiled with OPTIONS.
function(forefetch_precompile name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HEADERS;OPTIONS")
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "")
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  forefetch_configure(${name})
  target_link_libraries(${name} PRIVATE abseil Threads::Threads)
  target_compile_options(${name} PRIVATE ${arg_OPTIONS})
  target_precompile_headers(${name} PRIVATE ${common_header_list} ${arg_HEADERS})
  set_target_properties(${name} PROPERTIES FOREFETCH_OPTIONS "${arg_OPTIONS}")
endfunction()

# Compiles `target` with the precompiled `headers`, and with their options, which must match.
function(forefetch_use_headers target headers)
  get_property(options TARGET ${headers} PROPERTY FOREFETCH_OPTIONS)
  target_compile_options(${target} PRIVATE ${options})
  target_precompile_headers(${target} REUSE_FROM ${headers})
endfunction()

forefetch_precompile(common_headers)
