find_package(GTest CONFIG QUIET)
if(NOT TARGET GTest::gmock_main)
  message(STATUS "GoogleTest and GoogleMock were not found, so the tests are left out")
  return()
endif()

# GCC 12's sanitizers take the bytes before some blocks of thread-local storage for a header, and die.
set(no_tls_guess intercept_tls_get_addr=0)
set(environment "LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/sim"
                "ASAN_OPTIONS=${no_tls_guess}"
                "TSAN_OPTIONS=${no_tls_guess} suppressions='${CMAKE_CURRENT_SOURCE_DIR}/tsan.supp'")

# Optimising assertion macros is most of a test's build time.
forefetch_precompile(test_headers HEADERS <gmock/gmock.h> <gtest/gtest.h> <random> OPTIONS -O0)
target_link_libraries(test_headers PRIVATE GTest::gmock_main)

# unit/FOLDER/*.cpp becomes build/tests/FOLDER_test, which links the library of that folder.
forefetch_sources(unit_tests unit/*_test.cpp)
list(TRANSFORM unit_tests REPLACE ".*/tests/unit/([^/]+)/.*" "\\1" OUTPUT_VARIABLE folders)
list(REMOVE_DUPLICATES folders)
if(FOREFETCH_SANITIZE STREQUAL "thread")
  list(REMOVE_ITEM folders tools)  # They have one thread.
endif()
foreach(folder IN LISTS folders)
  forefetch_sources(sources unit/${folder}/*.cpp)
  forefetch_executable(${folder}_test tests ${sources})
  target_link_libraries(${folder}_test PRIVATE forefetch_${folder} GTest::gmock_main)
  # They run in the checkout's root: with no absolute path in them, checkouts share their objects.
  target_compile_definitions(${folder}_test PRIVATE
    ${managed_setting} FOREFETCH_FIXTURES="tests/fixtures")
  target_link_options(${folder}_test PRIVATE LINKER:--gc-sections)
  forefetch_use_headers(${folder}_test test_headers)
  add_test(NAME ${folder} COMMAND ${folder}_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${folder} PROPERTIES TIMEOUT 600
    ENVIRONMENT "${environment}")
endforeach()

# programs/NAME.cpp or NAME.c becomes build/tests/NAME, an ordinary CUDA program for simgpu.
file(GLOB programs CONFIGURE_DEPENDS programs/*.cpp programs/*.c)
foreach(source IN LISTS programs)
  cmake_path(GET source STEM name)
  forefetch_executable(${name} tests ${source})
  target_link_libraries(${name} PRIVATE cuda_headers Threads::Threads ${CMAKE_DL_LIBS}
    $<TARGET_NAME_IF_EXISTS:simgpu_cudart> $<TARGET_NAME_IF_EXISTS:simgpu_cuda>)
  target_link_options(${name} PRIVATE LINKER:--as-needed)
endforeach()
