// Each kind of fault in the use of CUDA's runtime is planted, and must be caught. The same code without the
// fault must pass.

#include <sys/mman.h>

#include <cmath>
#include <numeric>
#include <vector>

#include "simulator/tests/child.h"
#include "simulator/tests/planted_kernels.h"

namespace dstrain::test {
namespace {

void copy(const Gpu& gpu, cudaStream_t stream) {
  cudaMemcpyAsync(gpu.b, gpu.a, Gpu::kBytes, cudaMemcpyDeviceToDevice, stream);
}

void run_kernel(const Gpu& gpu, cudaStream_t stream, Planted fault = Planted::kNothing) {
  reverse(fault, gpu.a, gpu.b, Gpu::kFloats / 64, 64, stream);
}

/// The scenario with a GPU of its own.
std::function<void()> on_gpu(const std::function<void(const Gpu&)>& scenario) {
  return [scenario] { scenario(Gpu()); };
}

std::function<void()> in_capture(const std::function<void(const Gpu&)>& issue) {
  return on_gpu([issue](const Gpu& gpu) { gpu.capture([&] { issue(gpu); }); });
}

TEST_CASE("a graph does nothing when it is captured, and reads its inputs anew in each replay") {
  check_passes(on_gpu([](const Gpu& gpu) {
    cudaGraphExec_t graph = gpu.capture([&] {
      gpu.order(gpu.main, gpu.side);
      run_kernel(gpu, gpu.side);
      gpu.order(gpu.side, gpu.main);
    });
    require(std::isnan(gpu.read(gpu.b)));
    for (const float value : {1.0F, 2.0F}) {
      gpu.fill(gpu.a, value);
      cudaGraphLaunch(graph, gpu.main);
      require(gpu.read(gpu.b) == value);
    }
  }));
}

TEST_CASE("what a capture forbids is caught") {
  check_caught("waits for a stream that is being captured",
               in_capture([](const Gpu& gpu) { cudaStreamSynchronize(gpu.main); }));
  check_caught("waits for the device", in_capture([](const Gpu& /*gpu*/) { cudaDeviceSynchronize(); }));
  check_caught("pageable memory during a capture", in_capture([](const Gpu& gpu) { gpu.fill(gpu.a, 1); }));
  check_caught("cudaMalloc during a capture", in_capture([](const Gpu& /*gpu*/) { const Gpu another; }));
  check_caught("cudaEventQuery of an event that was recorded in a capture", in_capture([](const Gpu& gpu) {
                 cudaEventRecord(gpu.event, gpu.main);
                 cudaEventQuery(gpu.event);
               }));
  check_caught("recorded outside it", in_capture([](const Gpu& gpu) { gpu.order(gpu.side, gpu.main); }));
  check_caught("has not joined", in_capture([](const Gpu& gpu) {
                 gpu.order(gpu.main, gpu.side);
                 copy(gpu, gpu.side);
               }));
  check_caught("no replay would do it", in_capture([](const Gpu& gpu) { copy(gpu, gpu.side); }));
}

/// The main stream writes `a`, the side stream makes `b` of it, and the main stream overwrites `a`.
void hand_over(const Gpu& gpu, bool waits_before, bool waits_after) {
  gpu.order(gpu.main, gpu.side);
  cudaMemsetAsync(gpu.a, 0, Gpu::kBytes, gpu.main);
  if (waits_before) gpu.order(gpu.main, gpu.side);
  run_kernel(gpu, gpu.side);
  if (waits_after) gpu.order(gpu.side, gpu.main);
  cudaMemsetAsync(gpu.a + Gpu::kFloats - 1, 0, sizeof(float), gpu.main);
  gpu.order(gpu.side, gpu.main);
}

// Every order gives the same values here, so only the missing wait itself can show.
TEST_CASE("a dropped wait is caught, in a graph too") {
  for (const bool in_graph : {false, true}) {
    CAPTURE(in_graph);
    const auto scenario = [&](bool waits_before, bool waits_after) {
      return on_gpu([=](const Gpu& gpu) {
        const auto issue = [&] { hand_over(gpu, waits_before, waits_after); };
        in_graph ? static_cast<void>(cudaGraphLaunch(gpu.capture(issue), gpu.main)) : issue();
        cudaDeviceSynchronize();
      });
    };
    check_passes(scenario(true, true));
    check_caught("a wait between streams is missing", scenario(false, true));
    check_caught("a wait between streams is missing", scenario(true, false));
  }
}

TEST_CASE("streams may share a buffer, if they keep to their own bytes or the host has waited") {
  check_passes(on_gpu([](const Gpu& gpu) {
    gpu.fill(gpu.a, 1);
    cudaStreamSynchronize(gpu.main);
    reverse(Planted::kNothing, gpu.a, gpu.b, 1, 33, gpu.main);
    reverse(Planted::kNothing, gpu.a, gpu.b + 33, 1, 33, gpu.side);
    cudaDeviceSynchronize();
  }));
}

TEST_CASE("a host that does not wait for a copy sees none of it") {
  check_passes(on_gpu([](const Gpu& gpu) {
    float* pinned = nullptr;
    cudaMallocHost(reinterpret_cast<void**>(&pinned), sizeof(float));
    gpu.fill(gpu.a, 3);
    cudaMemcpyAsync(pinned, gpu.a, sizeof(float), cudaMemcpyDeviceToHost, gpu.main);
    cudaEventRecord(gpu.event, gpu.main);
    require(cudaEventQuery(gpu.event) == cudaErrorNotReady && std::isnan(*pinned));
    while (cudaEventQuery(gpu.event) != cudaSuccess) {
    }
    require(*pinned == 3);
  }));
}

TEST_CASE("the default stream is refused beside streams that do not wait for it") {
  check_caught("on the default stream", on_gpu([](const Gpu& gpu) {
                 gpu.fill(gpu.a, 1);
                 copy(gpu, nullptr);
               }));
}

bool has_protection_keys() {
  const int key = pkey_alloc(0, 0);
  return key >= 0 && pkey_free(key) == 0;
}

TEST_CASE("a host read of device memory is caught" * doctest::skip(!has_protection_keys())) {
  check_caught("the host touched device memory", on_gpu([](const Gpu& gpu) { require(gpu.a[0] != 1); }));
}

TEST_CASE("bad copies are caught") {
  check_caught("direction", on_gpu([](const Gpu& gpu) {
                 cudaMemcpyAsync(gpu.b, gpu.a, Gpu::kBytes, cudaMemcpyHostToDevice, gpu.main);
               }));
  check_caught("past the end", on_gpu([](const Gpu& gpu) { gpu.fill(gpu.a + 1, 1); }));
  check_caught("freed", on_gpu([](const Gpu& gpu) {
                 cudaFree(gpu.a);
                 copy(gpu, gpu.main);
               }));
}

TEST_CASE("a kernel has its values only with its barrier") {
  for (const Planted fault : {Planted::kNothing, Planted::kMissingBarrier}) {
    check_passes(on_gpu([&](const Gpu& gpu) {
      std::vector<float> values(Gpu::kFloats);
      std::iota(values.begin(), values.end(), 0);
      cudaMemcpyAsync(gpu.a, values.data(), Gpu::kBytes, cudaMemcpyHostToDevice, gpu.main);
      run_kernel(gpu, gpu.main, fault);
      require((gpu.read(gpu.b, 64) == 127) == (fault == Planted::kNothing));
    }));
  }
}

TEST_CASE("bad kernels and bad launches are caught") {
  const auto launch = [](Planted fault, unsigned blocks, unsigned threads, const float* in = nullptr) {
    return on_gpu([=](const Gpu& gpu) {
      reverse(fault, in == nullptr ? gpu.a : in, gpu.b, blocks, threads, gpu.main);
      cudaDeviceSynchronize();
    });
  };
  check_passes(launch(Planted::kNothing, 4, 256));
  check_caught("a grid of 0", launch(Planted::kNothing, 0, 256));
  check_caught("512 x 1 x 1 threads a block, and may have 256", launch(Planted::kNothing, 1, 512));
  check_caught("an illegal memory access", launch(Planted::kNothing, 5, 256));
  check_caught("a misaligned address", launch(Planted::kMisalignedLoad, 1, 32));
  check_caught("only some warps", launch(Planted::kPartialBarrier, 1, 64));
  const std::vector<float> pageable(32);
  check_caught("not pinned", launch(Planted::kNothing, 1, 32, pageable.data()));
}

TEST_CASE("the clock favours what moves fewer bytes") {
  check_passes(on_gpu([](const Gpu& gpu) {
    const auto time = [&](unsigned blocks) {
      cudaEvent_t end = nullptr;
      cudaEventCreate(&end);
      cudaEventRecord(gpu.event, gpu.main);
      reverse(Planted::kNothing, gpu.a, gpu.b, blocks, 64, gpu.main);
      cudaEventRecord(end, gpu.main);
      cudaEventSynchronize(end);
      float ms = 0;
      cudaEventElapsedTime(&ms, gpu.event, end);
      return ms;
    };
    const float slow = time(8);
    require(time(7) < slow && slow < time(9));
  }));
}

TEST_CASE("a call that is not simulated is named") {
  check_caught("cudaMallocManaged is not simulated", [] {
    void* memory = nullptr;
    cudaMallocManaged(&memory, 1);
  });
}

}  // namespace
}  // namespace dstrain::test
