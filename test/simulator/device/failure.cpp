#include "simulator/device/failure.h"

#include <execinfo.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>

namespace dstrain::simulator {
namespace {

thread_local std::string_view running;
std::array<struct sigaction, NSIG> earlier_actions;

void on_fault(int signal, siginfo_t* info, void* /*context*/) {
  if (signal == SIGSEGV && info->si_code == SEGV_PKUERR)
    fail("the host touched device memory at {}", info->si_addr);
  if (running.empty()) {  // The program's own fault, which recurs under the handler that it had.
    sigaction(signal, &earlier_actions.at(signal), nullptr);
    return;
  }
  if (signal == SIGFPE) fail("an integer division by zero");
  fail("an illegal memory access at {}", info->si_addr);
}

}  // namespace

void fail_with(std::string_view message) {
  std::fflush(stdout);
  fmt::print(stderr, "simulator: {}{}{}\n", message, running.empty() ? "" : ", while running ", running);
  if (running.empty()) {
    std::array<void*, 24> frames{};
    backtrace_symbols_fd(frames.data(), backtrace(frames.data(), frames.size()), STDERR_FILENO);
  }
  std::_Exit(kFailureStatus);
}

void note_running(std::string_view work) { running = work; }

void trap_faults() {
  struct sigaction action{};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO;
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE})
    sigaction(signal, &action, &earlier_actions.at(signal));
}

/// Where every function of NVIDIA's libraries leads that the simulator does not define. See make_stubs.
extern "C" [[noreturn]] void dstrain_simulator_unknown_call(const char* function) {
  fail("{} is not simulated. Add it under test/simulator/api", function);
}

}  // namespace dstrain::simulator
