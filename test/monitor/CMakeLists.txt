dstrain_test(monitor SOURCES monitors_test.cpp USES dstrain_monitor)

if(DSTRAIN_NVTX_INCLUDE)
  add_library(nvtx_recorder MODULE nvtx_recorder.cpp)
  target_include_directories(nvtx_recorder SYSTEM PRIVATE ${DSTRAIN_NVTX_INCLUDE})
  set_target_properties(nvtx_recorder PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test)
endif()
