#pragma once

#include <cuda_runtime_api.h>
#include <doctest/doctest.h>

#include <functional>
#include <string>
#include <string_view>

/// A failure ends the process, so each scenario runs in a child of its own. The tests' process never starts
/// the device, whose thread a child would not inherit.
namespace dstrain::test {

struct Ending {
  int status = 0;  ///< The first that is not 0.
  std::string errors;
};

/// Runs `scenario(rank)` in that many children at once. When one fails the others are killed, as by mpirun.
Ending run_ranks(int ranks, const std::function<void(int)>& scenario);

void check_passes(const std::function<void()>& scenario);
/// Checks that the simulator ends it with this message.
void check_caught(std::string_view message, const std::function<void()>& scenario);
void check_caught(std::string_view message, const Ending& ending);

/// For a scenario's own checks, which doctest would not see from the child.
void require(bool condition);

/// Two streams that do not block, an event, and two buffers of `kFloats` on the device.
struct Gpu {
  static constexpr int kFloats = 1024;
  static constexpr std::size_t kBytes = kFloats * sizeof(float);

  Gpu();

  /// Makes `waiter` wait for what has been issued to `other`.
  void order(cudaStream_t other, cudaStream_t waiter) const;
  void fill(float* buffer, float value) const;
  /// Element `index`, once the main stream is done.
  [[nodiscard]] float read(const float* buffer, int index = 0) const;
  /// Captures what `issue` queues on the main stream.
  cudaGraphExec_t capture(const std::function<void()>& issue) const;  // NOLINT(modernize-use-nodiscard)

  cudaStream_t main = nullptr;
  cudaStream_t side = nullptr;
  cudaEvent_t event = nullptr;
  float* a = nullptr;
  float* b = nullptr;
};

}  // namespace dstrain::test
