# Helpers that give each folder's targets the same settings.

# Passed only to the code that tests it, so that builds with and without it share the other objects.
set(managed_setting FOREFETCH_MANAGED=$<BOOL:${FOREFETCH_MANAGED}>)

# Sets `result` to the files that match the patterns, in this folder and below it.
function(forefetch_sources result)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN})
  if(NOT FOREFETCH_MANAGED)
    list(FILTER sources EXCLUDE REGEX "/shim/engines/managed/")
  endif()
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

function(forefetch_configure target)
  set_target_properties(${target} PROPERTIES
    C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  # -Werror=undef: a setting such as FOREFETCH_MANAGED must not read as 0 where it was not passed.
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wno-missing-field-initializers -Werror=undef)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    # It sees impossible copies inside std::string (GCC bug 105329).
    target_compile_options(${target} PRIVATE -Wno-restrict -Wno-stringop-overflow)
  endif()
  if(FOREFETCH_WERROR AND NOT FOREFETCH_SANITIZE)  # Instrumented code draws false warnings.
    target_compile_options(${target} PRIVATE -Werror)
  endif()
endfunction()

# A static library of every source in this folder, which links the remaining arguments.
function(forefetch_library target)
  forefetch_sources(sources *.cpp)
  add_library(${target} STATIC ${sources})
  forefetch_configure(${target})
  forefetch_use_headers(${target} common_headers)
  target_link_libraries(${target} PUBLIC ${ARGN})
endfunction()

# An executable in `folder` of the build tree.
function(forefetch_executable target folder)
  add_executable(${target} ${ARGN})
  forefetch_configure(${target})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
endfunction()

# Frees a shipped binary from the C++ runtime of the machine that built it.
function(forefetch_link_standalone target)
  target_link_options(${target} PRIVATE LINKER:--gc-sections LINKER:--as-needed)
  if(NOT FOREFETCH_SANITIZE)
    target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc)
  endif()
endfunction()

# For code that a sanitizer's runtime calls before it is ready.
function(forefetch_uninstrumented source)
  set_source_files_properties(${source} PROPERTIES
    COMPILE_OPTIONS -fno-sanitize=all SKIP_PRECOMPILE_HEADERS ON)
endfunction()
