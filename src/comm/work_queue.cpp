#include "comm/work_queue.h"

#include <ATen/Parallel.h>
#include <omp.h>

#include "comm/watchdog/activity.h"

namespace dstrain::comm {

WorkQueue::WorkQueue() : thread_([this](const std::stop_token& stop) { run(stop); }) {}

Ticket WorkQueue::submit(std::function<void()> work) {
  {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(work));
  }
  changed_.notify_all();
  return Ticket{++submitted_};
}

void WorkQueue::wait(Ticket ticket) {
  activity::note_progress();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return finished_ >= static_cast<std::int64_t>(ticket) || failure_; });
  if (failure_) std::rethrow_exception(failure_);
}

void WorkQueue::run(const std::stop_token& stop) {
  at::internal::lazy_init_num_threads();
  omp_set_num_threads(1);  // The cores belong to the main stream.
  std::unique_lock lock(mutex_);
  while (!failure_ && changed_.wait(lock, stop, [&] { return !queue_.empty(); })) {
    const std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    failure_ = failure;
    ++finished_;
    changed_.notify_all();
  }
}

}  // namespace dstrain::comm
