#pragma once

#include <fmt/format.h>

#include <string_view>
#include <utility>

namespace dstrain::simulator {

/// The exit status after a broken rule. dstrain has no such status of its own.
inline constexpr int kFailureStatus = 70;

[[noreturn]] void fail_with(std::string_view message);

/// Prints the message and the stack, and ends the process. A real GPU would return an error code, which the
/// program might ignore, or give a wrong result and say nothing.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  fail_with(fmt::format(format, std::forward<Args>(args)...));
}

/// Names the work that this thread is doing for the device, for the message of a failure. Empty for none.
void note_running(std::string_view work);

/// Makes a failure of any memory fault in the device's work, and of any host access to device memory.
void trap_faults();

}  // namespace dstrain::simulator
