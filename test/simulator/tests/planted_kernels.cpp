#include "simulator/tests/planted_kernels.h"

#include <cuda_runtime.h>

namespace dstrain::test {
namespace {

constexpr int kMostThreads = 256;

template <int MostThreads>
__global__ void __launch_bounds__(MostThreads) reverse_kernel(Planted fault, const float* in, float* out) {
  __shared__ float values[MostThreads];
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  values[threadIdx.x] = in[index];
  if (fault == Planted::kMisalignedLoad)
    values[threadIdx.x] = static_cast<float>(*reinterpret_cast<const double*>(in + 1));
  if (fault == Planted::kPartialBarrier ? threadIdx.x < 32 : fault != Planted::kMissingBarrier)
    __syncthreads();
  out[index] = values[blockDim.x - 1 - threadIdx.x];
}

}  // namespace

void reverse(Planted fault, const float* in, float* out, unsigned blocks, unsigned threads, void* stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(stream);
  cudaLaunchKernelEx(&config, reverse_kernel<kMostThreads>, fault, in, out);
}

}  // namespace dstrain::test
