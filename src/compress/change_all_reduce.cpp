#include "compress/change_all_reduce.h"

#include "comm/tensors.h"
#include "kernels/diloco.h"

namespace dstrain::compress {
namespace {

/// Each of `messages` cut into one run for each worker, as `Group::all_to_all` takes them.
std::vector<at::Tensor> runs_of(const std::vector<at::Tensor>& messages, int workers) {
  std::vector<at::Tensor> runs;
  for (const at::Tensor& message : messages) {
    for (const at::Tensor& run : message.view({workers, -1}).unbind()) runs.push_back(run);
  }
  return runs;
}

}  // namespace

ChangeAllReduce::ChangeAllReduce(const Fragment& fragment, const config::Diloco& options,
                                 comm::WorkerLink& link, const comm::Device& device)
    : link_(&link), bits_(options.bits), bytes_sent_(bytes_sent_for(fragment, options)) {
  std::vector<std::int64_t> sizes;
  for (const zero::UnitSpec* unit : fragment.units) {
    const std::int64_t count = unit->shard_size / unit->replicas.size();
    part_counts_.push_back(count / options.workers);
    sizes.push_back(message_bytes(count, options));
  }
  const std::int64_t bytes = message_bytes(fragment.count, options);
  memory_ = device.host_memory(kernels::divide_up(bytes, sizeof(float)), DType::kFloat32, /*pinned=*/true);
  messages_ = memory_.view(at::kByte).narrow(0, 0, bytes).split_with_sizes(sizes);
  if (options.workers == 1) return;
  inboxes_ = at::empty({bytes}, at::kByte).split_with_sizes(sizes);
  if (options.bits < 32) error_ = at::zeros({fragment.count / options.workers}, at::kFloat);
}

void ChangeAllReduce::start() {
  is_started_.fill_(1);
  if (link_->workers() == 1) return;
  ticket_ = link_->submit(bytes_sent_, [bits = bits_, counts = part_counts_, messages = messages_,
                                        inboxes = inboxes_, errors = error_](comm::Group& workers) {
    const std::vector<at::Tensor> parts = runs_of(messages, workers.size());
    workers.all_to_all(parts, runs_of(inboxes, workers.size()));
    std::vector<at::Tensor> means;
    std::int64_t first = 0;
    for (std::size_t unit = 0; unit < inboxes.size(); ++unit) {
      const at::Tensor mean = workers.mine(inboxes[unit]);
      kernels::launch(
          {}, kernels::MergeChanges{.count = counts[unit],
                                    .in = {data_of<std::uint16_t>(inboxes[unit]), bits},
                                    .workers = workers.size(),
                                    .error = errors.defined() ? data_of<float>(errors) + first : nullptr,
                                    .out = {data_of<std::uint16_t>(mean), bits}});
      means.insert(means.end(), workers.size(), mean);
      first += counts[unit];
    }
    workers.all_to_all(means, parts);
  });
}

void ChangeAllReduce::finish() {
  link_->wait(ticket_);
  is_started_.fill_(0);
}

std::vector<std::pair<std::string, at::Tensor>> ChangeAllReduce::state() const {
  std::vector<std::pair<std::string, at::Tensor>> all = {{"is_started", is_started_}, {"mean", memory_}};
  if (error_.defined()) all.emplace_back("server_error", error_);
  return all;
}

}  // namespace dstrain::compress
