#include "simulator/tests/child.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <vector>

#include "simulator/device/failure.h"
#include "support/support.h"

namespace dstrain::test {

Ending run_ranks(int ranks, const std::function<void(int)>& scenario) {
  constexpr unsigned kHangSeconds = 120;
  const ScratchFolder folder;
  const fs::path errors = folder.write("errors", "");
  std::fflush(nullptr);
  std::vector<pid_t> children;
  for (int rank = 0; rank < ranks; ++rank) {
    if (children.emplace_back(fork()) != 0) continue;
    alarm(kHangSeconds);
    require(std::freopen(errors.c_str(), "a", stderr) != nullptr);
    std::setvbuf(stderr, nullptr, _IONBF, 0);
    try {
      scenario(rank);
    } catch (const std::exception& error) {
      std::fputs(error.what(), stderr);
      require(false);
    }
    std::_Exit(0);
  }
  Ending ending;
  while (!children.empty()) {
    int status = 0;
    std::erase(children, wait(&status));
    if (status == 0 || ending.status != 0) continue;
    ending.status = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
    for (const pid_t other : children) kill(other, SIGKILL);
  }
  ending.errors = read_file(errors, 1 << 20);
  return ending;
}

void check_passes(const std::function<void()>& scenario) {
  const Ending ending = run_ranks(1, [&](int /*rank*/) { scenario(); });
  CHECK_MESSAGE(ending.status == 0, ending.errors);
}

void check_caught(std::string_view message, const std::function<void()>& scenario) {
  check_caught(message, run_ranks(1, [&](int /*rank*/) { scenario(); }));
}

void check_caught(std::string_view message, const Ending& ending) {
  INFO(std::string(message));
  CHECK(ending.status == simulator::kFailureStatus);
  CHECK_CONTAINS(ending.errors, message);
}

void require(bool condition) {
  if (!condition) std::_Exit(1);
}

Gpu::Gpu() {
  for (cudaStream_t* stream : {&main, &side}) cudaStreamCreateWithPriority(stream, cudaStreamNonBlocking, 0);
  cudaEventCreate(&event);
  for (float** buffer : {&a, &b}) cudaMalloc(reinterpret_cast<void**>(buffer), kBytes);
}

void Gpu::order(cudaStream_t other, cudaStream_t waiter) const {
  cudaEventRecord(event, other);
  cudaStreamWaitEvent(waiter, event);
}

void Gpu::fill(float* buffer, float value) const {
  cudaMemcpyAsync(buffer, std::vector(kFloats, value).data(), kBytes, cudaMemcpyHostToDevice, main);
}

float Gpu::read(const float* buffer, int index) const {
  float value = 0;
  cudaMemcpyAsync(&value, buffer + index, sizeof value, cudaMemcpyDeviceToHost, main);
  return value;
}

cudaGraphExec_t Gpu::capture(const std::function<void()>& issue) const {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  cudaStreamBeginCapture(main, cudaStreamCaptureModeGlobal);
  issue();
  cudaStreamEndCapture(main, &graph);
  cudaGraphInstantiateWithFlags(&executable, graph, 0);
  cudaGraphDestroy(graph);
  return executable;
}

}  // namespace dstrain::test
