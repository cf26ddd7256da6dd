// The CUDA runtime's devices and error codes, and the few calls of the driver that LibTorch makes.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <atomic>
#include <utility>

#include "simulator/api/last_error.h"
#include "simulator/device/failure.h"
#include "simulator/device/options.h"

using namespace dstrain::simulator;

namespace {

constexpr int kNone = -1;

thread_local cudaError_t last_error = cudaSuccess;
thread_local int current_device = 0;
/// A rank has one GPU, so the simulator keeps the memory and the streams of only one.
std::atomic<int> device_with_context = kNone;

bool exists(int device) { return device >= 0 && device < options().gpus; }

}  // namespace

cudaError_t dstrain::simulator::report(cudaError_t error) { return last_error = error; }

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  if (error == cudaErrorInvalidDevice) return "invalid device ordinal";
  if (error == cudaErrorNoKernelImageForDevice)
    return "no kernel image is available for execution on the device";
  return error == cudaSuccess ? "no error" : "device not ready";
}
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = options().gpus;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return report(cudaErrorInvalidDevice);
  if (const int other = device_with_context.exchange(device); other != kNone && other != device)
    fail("a process that uses GPU {} starts a context on GPU {}, and takes memory there", other, device);
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!exists(device)) return report(cudaErrorInvalidDevice);
  const Card& card = options().card;
  cudaDeviceProp& p = *properties = {};
  fmt::format_to_n(p.name, sizeof p.name - 1, "{} (simulated)", card.name);
  fmt::format_to_n(p.uuid.bytes, sizeof p.uuid.bytes, "simulated {}", device);
  p.pciBusID = device + 1;
  p.major = card.major;
  p.minor = card.minor;
  p.totalGlobalMem = card.memory_bytes;
  p.multiProcessorCount = card.multiprocessors;
  p.maxThreadsPerMultiProcessor = card.threads_per_multiprocessor;
  p.maxBlocksPerMultiProcessor = 16;
  p.warpSize = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = UINT16_MAX;
  p.regsPerBlock = p.regsPerMultiprocessor = 64 * 1024;
  p.sharedMemPerBlock = 48 * 1024;
  p.sharedMemPerBlockOptin = card.shared_bytes;
  p.sharedMemPerMultiprocessor = card.shared_bytes + (card.major >= 8 ? 1024 : 0);
  p.unifiedAddressing = p.canMapHostMemory = p.concurrentKernels = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp p;
  if (const cudaError_t error = cudaGetDeviceProperties(&p, device); error != cudaSuccess) return error;
  for (const auto& [known, answer] : std::initializer_list<std::pair<cudaDeviceAttr, std::size_t>>{
           {cudaDevAttrComputeCapabilityMajor, p.major},
           {cudaDevAttrComputeCapabilityMinor, p.minor},
           {cudaDevAttrMultiProcessorCount, p.multiProcessorCount},
           {cudaDevAttrMaxGridDimX, p.maxGridSize[0]},
           {cudaDevAttrMaxSharedMemoryPerBlock, p.sharedMemPerBlock},
           {cudaDevAttrMaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin},
           {cudaDevAttrMaxSharedMemoryPerMultiprocessor, p.sharedMemPerMultiprocessor}}) {
    if (known != attribute) continue;
    *value = static_cast<int>(answer);
    return cudaSuccess;
  }
  fail("device attribute {} is not simulated", fmt::underlying(attribute));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

// This library is called libcuda.so.1, so that LibTorch finds these where it looks for the driver.
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = device == device_with_context ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&device_with_context);
  return CUDA_SUCCESS;
}

// LibTorch looks up many of the driver's functions at once, and calls few.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* result) {
  constexpr auto kUnknown = +[] { fail("a function of the CUDA driver is not simulated"); };
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(kUnknown);
  if (result != nullptr) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
}
