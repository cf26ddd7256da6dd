find_package(doctest REQUIRED)

add_library(dstrain_test_support STATIC support/main.cpp support/support.cpp)
target_include_directories(dstrain_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(dstrain_test_support PUBLIC dstrain_base doctest::doctest)

foreach(folder base config tokenizer data kernels comm ops compress checkpoint monitor plan fuzz)
  add_subdirectory(${folder})
endforeach()
if(DSTRAIN_HAS_CUDA AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_subdirectory(simulator)
endif()
