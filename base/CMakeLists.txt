forefetch_library(forefetch_base abseil cuda_headers Threads::Threads ${CMAKE_DL_LIBS})
target_compile_definitions(forefetch_base PRIVATE ${managed_setting})
forefetch_uninstrumented(real_dlsym.cpp)
