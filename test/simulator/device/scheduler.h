#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "simulator/device/work.h"

/// The thread that is the device. It runs a task only when the host or another rank waits for it, and then
/// only what that task depends on. So a host that reads a result too early, or reuses a buffer that a copy
/// has yet to read, gets wrong values every time. Any thread may call these.
namespace dstrain::simulator::scheduler {

/// Tasks that run in order.
struct Queue;
/// Work that has been issued, or a mere point in a queue.
struct Task;
using TaskPtr = std::shared_ptr<Task>;

/// It lasts as long as the process.
Queue& new_queue();

/// Appends a task that also waits for those in `after`, of which any may be null. So may `work`.
TaskPtr push(Queue& queue, std::shared_ptr<const Work> work, std::vector<TaskPtr> after = {});
/// Null if nothing has been pushed.
TaskPtr last_of(const Queue& queue);

/// Blocks until the task is done. Null is done.
void await(const TaskPtr& task);
void await_all();
/// Whether the task is done. A thread that keeps asking, and issues nothing in between, is waiting for it.
bool poll(const TaskPtr& task);

/// When a task that is done finished, by a clock that counts only launches and bytes.
std::optional<double> finish_ms(const TaskPtr& task);

/// `is_awaited` says whether another rank waits for this one's next collective.
void serve_peers(std::function<bool()> is_awaited);

}  // namespace dstrain::simulator::scheduler
