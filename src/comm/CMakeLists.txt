# The watchdog's parts that know nothing of tensors or MPI.
dstrain_library(heartbeat SOURCES activity.cpp judge.cpp launcher.cpp link.cpp sockets.cpp start_deadline.cpp USES dstrain_base)

dstrain_library(comm TORCH
  SOURCES collective_log.cpp cpu_allocator.cpp cpu_device.cpp device.cpp group.cpp mpi_calls.cpp mpi_group.cpp placement.cpp
          versions.cpp watchdog.cpp world.cpp
  USES dstrain_heartbeat dstrain_kernels MPI::MPI_CXX)

if(DSTRAIN_HAS_CUDA)
  target_sources(dstrain_heartbeat PRIVATE machine_code.cu stamp.cu)
  target_link_libraries(dstrain_heartbeat PUBLIC cuda::runtime)
  target_sources(dstrain_comm PRIVATE cuda_device.cpp nccl_group.cpp)
  target_link_libraries(dstrain_comm PUBLIC torch::cuda)
else()
  target_sources(dstrain_comm PRIVATE no_cuda.cpp)
endif()
# Compiled, though not linked, in every build, so that the CPU-only build cannot rot unseen.
add_library(dstrain_no_cuda OBJECT no_cuda.cpp)
target_link_libraries(dstrain_no_cuda PRIVATE dstrain_options)
dstrain_use_torch(dstrain_no_cuda)
