set(kernel_sources add_norm.cpp attention.cpp bias_gelu.cpp column_sums.cpp cross_entropy.cpp embedding.cpp flat.cpp rope.cpp routing.cpp rows.cpp span_head.cpp swiglu.cpp
                   batch_norm.cpp cached_attention.cpp bias.cpp diloco.cpp filters.cpp gate.cpp images.cpp lora.cpp max_pool.cpp one_bit.cpp signs.cpp step_state.cpp update.cpp)
list(TRANSFORM kernel_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(DSTRAIN_KERNEL_SOURCES ${kernel_sources} PARENT_SCOPE)

# Never -ffast-math: it would delete the overflow check.
add_library(dstrain_cpu_kernels OBJECT cpu_matmul.cpp cpu_philox.cpp launch.cpp ${kernel_sources})
target_link_libraries(dstrain_cpu_kernels PUBLIC dstrain_options OpenMP::OpenMP_CXX)
target_compile_options(dstrain_cpu_kernels PRIVATE -fno-math-errno -fno-trapping-math -ffp-contract=off
                       -Wno-psabi)  # Packs pass only between inlined functions.
set_source_files_properties(cpu_matmul.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  # Tuning only. The generic one copies a pack as two halves and then stalls reading it whole: GELU takes 5 times as long.
  target_compile_options(dstrain_cpu_kernels PRIVATE -mtune=skylake-avx512)
endif()

dstrain_library(kernels SOURCES $<TARGET_OBJECTS:dstrain_cpu_kernels> USES dstrain_base)
# The simulator finds a kernel by the name of its .cu file.
set_target_properties(dstrain_kernels PROPERTIES UNITY_BUILD OFF)
target_link_libraries(dstrain_kernels PUBLIC ${OpenMP_CXX_LIBRARIES})

# The same files once more, for the GPU.
if(DSTRAIN_HAS_CUDA)
  foreach(source ${kernel_sources})
    cmake_path(GET source STEM name)
    file(CONFIGURE OUTPUT ${name}.cu CONTENT "#define DSTRAIN_CUDA_BACKEND\n#include \"kernels/${name}.cpp\"\n")
    target_sources(dstrain_kernels PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
  endforeach()
  # So that a GPU packs the same bits as a CPU.
  set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/signs.cu ${CMAKE_CURRENT_BINARY_DIR}/diloco.cu
                              PROPERTIES COMPILE_OPTIONS -fmad=false)
  target_link_libraries(dstrain_kernels PUBLIC cuda::runtime)
endif()
