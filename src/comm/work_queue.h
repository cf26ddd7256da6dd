#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace dstrain::comm {

/// Names a piece of queued work. The default names none.
enum class Ticket : std::int64_t {};

/// A thread that runs pieces of work in order, beside the one thread that submits them and waits for them.
/// It finishes them all before it is destroyed, unless one has thrown.
class WorkQueue {
 public:
  WorkQueue();

  Ticket submit(std::function<void()> work);
  /// Throws what any piece of work has thrown.
  void wait(Ticket ticket);
  void join() { wait(Ticket{submitted_}); }

 private:
  void run(const std::stop_token& stop);

  std::int64_t submitted_ = 0;  ///< The submitting thread's own.
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::function<void()>> queue_;
  std::int64_t finished_ = 0;
  std::exception_ptr failure_;
  std::jthread thread_;
};

}  // namespace dstrain::comm
