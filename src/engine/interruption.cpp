#include "engine/interruption.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "base/log.h"
#include "monitor/process.h"

namespace dstrain::engine {
namespace {

constexpr std::array kStopSignals = {SIGUSR1, SIGTERM, SIGINT};

constinit std::atomic<int> noted_signal = 0;

void handle_with(int signal, void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  sigaction(signal, &action, nullptr);
}

// Schedulers send SIGTERM more than once, so only a person at a terminal gets to insist.
void note(int signal) {
  const int saved_errno = errno;
  noted_signal = signal;
  if (signal == SIGINT) {
    handle_with(SIGINT, SIG_DFL);
    constexpr std::string_view kHint = "\nsaving before stopping. Press Ctrl-C again to stop without\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kHint.data(), kHint.size());
  }
  errno = saved_errno;
}

std::optional<double> seconds_left_in_slurm_job() {
  const char* variable = std::getenv("SLURM_JOB_END_TIME");
  const std::string_view text = variable != nullptr ? variable : "";
  std::int64_t end = 0;
  if (std::from_chars(text.begin(), text.end(), end).ptr != text.end()) {
    log::warn("SLURM_JOB_END_TIME is ignored, because \"{}\" is not a count of seconds since 1970", text);
    return std::nullopt;
  }
  if (end <= 0) return std::nullopt;
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  return static_cast<double>(end) - now.count();
}

}  // namespace

void catch_stop_signals() {
  for (const int signal : kStopSignals) {
    if (signal != noted_signal) handle_with(signal, note);
  }
}

void release_stop_signals() {
  for (const int signal : kStopSignals) handle_with(signal, SIG_DFL);
  if (noted_signal != 0) static_cast<void>(std::raise(noted_signal));
}

StopWatch::StopWatch(const config::Train& train) : time_limit_s_(train.time_limit_s) {
  const double age = monitor::seconds_since_launch();
  launch_ = std::chrono::steady_clock::now() - Seconds(age);
  if (const std::optional<double> left = seconds_left_in_slurm_job()) allotment_s_ = age + *left;
}

std::string StopWatch::signal() {
  const int signal = noted_signal;
  return signal == 0 ? "" : fmt::format("SIG{}", sigabbrev_np(signal));
}

// However slow a save is thought to be, a job gets half of its time for training.
const std::string& StopWatch::reason(double seconds_to_stop) {
  constexpr double kSpareSeconds = 10;
  if (reason_.empty()) reason_ = signal();
  if (!reason_.empty()) return reason_;
  const double age = Seconds(std::chrono::steady_clock::now() - launch_).count();
  if (time_limit_s_ > 0 && age >= time_limit_s_) {
    reason_ = fmt::format("train.time_limit_s ({} s)", time_limit_s_);
  } else if (allotment_s_ &&
             *allotment_s_ - age <= std::min(*allotment_s_ / 2, seconds_to_stop + kSpareSeconds)) {
    reason_ = "the end of the job's time (SLURM_JOB_END_TIME)";
  }
  return reason_;
}

}  // namespace dstrain::engine
