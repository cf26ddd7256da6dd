cmake_minimum_required(VERSION 3.22)
project(dstrain VERSION 0.1.0 LANGUAGES CXX)

set(DSTRAIN_TORCH_DIR "" CACHE PATH "LibTorch: the folder that holds include/ and lib/")
set(DSTRAIN_ARROW_DIR "" CACHE PATH "Arrow: the folder of the pyarrow package; by default the one beside LibTorch")
set(DSTRAIN_CUDA AUTO CACHE STRING "ON, OFF, or AUTO: on when the toolkit and a CUDA LibTorch are found")
option(DSTRAIN_TESTS "Build the tests" ON)
option(DSTRAIN_UNITY "Compile each folder as one unit, which halves a build from nothing" ON)
option(DSTRAIN_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(LibTorch)
include(Arrow)
include(Cuda)
include(Dependencies)
include(Targets)

# A folder may use only the folders before it.
foreach(folder base config tokenizer jinja data kernels comm fp16 params tuning ops nn models tasks optim zero compress checkpoint lora monitor
               report engine plan job train matrix)
  add_subdirectory(src/${folder})
endforeach()
add_subdirectory(apps)
include(Install)

if(DSTRAIN_TESTS)
  enable_testing()
  add_subdirectory(test)
endif()
