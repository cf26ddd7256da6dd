dstrain_test(kernels SOURCES step_test.cpp USES dstrain_kernels OpenMP::OpenMP_CXX)

if(DSTRAIN_HAS_CUDA)
  dstrain_test(kernels_on_gpu SOURCES backends_test.cpp images_test.cpp optimizers_test.cpp twin.cpp USES dstrain_kernels OpenMP::OpenMP_CXX)
  set_tests_properties(kernels_on_gpu PROPERTIES SKIP_REGULAR_EXPRESSION "test cases: +0 ")
endif()

# The CUDA backend, compiled by the host compiler against an emulation, with misaligned accesses trapped.
add_library(dstrain_emulated_kernels OBJECT ${DSTRAIN_KERNEL_SOURCES} emulator/emulator.cpp)
target_include_directories(dstrain_emulated_kernels PUBLIC emulator)
target_compile_definitions(dstrain_emulated_kernels PRIVATE DSTRAIN_CUDA_BACKEND INTERFACE DSTRAIN_EMULATED)
target_compile_options(dstrain_emulated_kernels PRIVATE -O1 -fsanitize=alignment -fsanitize-undefined-trap-on-error)
target_link_libraries(dstrain_emulated_kernels PUBLIC dstrain_options OpenMP::OpenMP_CXX)
dstrain_test(kernels_emulated SOURCES backends_test.cpp images_test.cpp optimizers_test.cpp twin.cpp USES dstrain_emulated_kernels dstrain_cpu_kernels)
