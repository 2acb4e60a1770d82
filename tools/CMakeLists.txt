forefetch_sources(sources *.cpp)
list(FILTER sources EXCLUDE REGEX "/tools/(main\\.cpp$|demo_model/)")

add_library(forefetch_tools STATIC ${sources})
forefetch_configure(forefetch_tools)
target_link_libraries(forefetch_tools PUBLIC forefetch_prefetch nlohmann_json)
if(FOREFETCH_SANITIZE)
  forefetch_precompile(tools_headers OPTIONS -O0)  # Optimising them instrumented takes minutes.
  forefetch_use_headers(forefetch_tools tools_headers)
else()
  forefetch_use_headers(forefetch_tools common_headers)
endif()
list(FILTER sources INCLUDE REGEX "/tools/(commands|doctor)/")
set_source_files_properties(${sources} PROPERTIES COMPILE_DEFINITIONS ${managed_setting})

forefetch_executable(forefetch bin main.cpp)
forefetch_link_standalone(forefetch)
target_compile_definitions(forefetch PRIVATE
  ${managed_setting} FOREFETCH_VERSION="${PROJECT_VERSION}")
target_link_libraries(forefetch PRIVATE forefetch_tools cli11)
# Optimising the parser triples its build time and gains nothing.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
