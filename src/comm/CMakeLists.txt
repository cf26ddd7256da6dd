# The watchdog's parts that know nothing of tensors or MPI.
dstrain_library(heartbeat
  SOURCES launcher.cpp watchdog/activity.cpp watchdog/failure_detector.cpp watchdog/link.cpp watchdog/sockets.cpp
          watchdog/start_deadline.cpp
  USES dstrain_base)

dstrain_library(comm TORCH
  SOURCES collective_log.cpp device/cpu_allocator.cpp device/cpu_device.cpp device/device.cpp device/guard.cpp
          group.cpp mesh.cpp mpi_calls.cpp mpi_group.cpp device/placement.cpp watchdog/watchdog.cpp work_queue.cpp
          worker_link.cpp world.cpp
  USES dstrain_heartbeat dstrain_kernels MPI::MPI_CXX)

if(DSTRAIN_HAS_CUDA)
  target_sources(dstrain_heartbeat PRIVATE device/machine_code.cu watchdog/stamp.cu)
  set_source_files_properties(device/machine_code.cu watchdog/stamp.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(dstrain_heartbeat PUBLIC cuda::runtime)
  target_sources(dstrain_comm PRIVATE device/cuda_device.cpp nccl_group.cpp)
  target_link_libraries(dstrain_comm PUBLIC torch::cuda)
else()
  target_sources(dstrain_comm PRIVATE device/no_cuda.cpp)
endif()
# Compiled, though not linked, in every build, so that the CPU-only build cannot rot unseen.
add_library(dstrain_no_cuda OBJECT device/no_cuda.cpp)
target_link_libraries(dstrain_no_cuda PRIVATE dstrain_options)
dstrain_use_torch(dstrain_no_cuda)
