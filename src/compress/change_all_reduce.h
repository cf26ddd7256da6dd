#pragma once

#include <vector>

#include "comm/worker_link.h"
#include "compress/fragments.h"

namespace dstrain::compress {

/// Averages one fragment's quantised changes over DiLoCo's workers (kernels/diloco.h), on the host and while
/// training goes on. An all-to-all takes each part to the worker that merges it, with error feedback, and a
/// second brings back the means. So a worker sends about twice the message, however many workers there are.
class ChangeAllReduce {
 public:
  ChangeAllReduce(const Fragment& fragment, const config::Diloco& options, comm::WorkerLink& link,
                  const comm::Device& device);

  /// The pinned bytes for the fragment's unit number `index`: this rank's message before `start`, and the
  /// mean after `finish`.
  [[nodiscard]] const at::Tensor& message(std::size_t index) const { return messages_[index]; }

  /// Starts averaging, once the main stream has written the messages. Collective.
  void start();
  [[nodiscard]] bool is_started() const { return is_started_.item<float>() != 0; }
  /// Blocks the host until the means are there.
  void finish();

  /// All that it carries from step to step, as flat fp32 tensors by name. The link must be idle to read them.
  [[nodiscard]] std::vector<std::pair<std::string, at::Tensor>> state() const;

 private:
  comm::WorkerLink* link_;
  int bits_;
  std::int64_t bytes_sent_;
  std::vector<std::int64_t> part_counts_;  ///< The elements of each unit that this rank merges.
  at::Tensor memory_;                      ///< Of all the messages.
  std::vector<at::Tensor> messages_;
  std::vector<at::Tensor> inboxes_;  ///< For each unit, every worker's message about this rank's part.
  at::Tensor error_;                 ///< What this rank has yet to send of the means of its parts.
  at::Tensor is_started_ = at::zeros({1}, at::kFloat);
  comm::Ticket ticket_{};
};

}  // namespace dstrain::compress
