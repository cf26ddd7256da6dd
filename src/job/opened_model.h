#pragma once

#include "job/loaded_job.h"
#include "tasks/prediction.h"

namespace dstrain::job {

/// A trained model that one rank runs alone, and the query that it is to answer. It opens the device and
/// loads the weights on first use, so that a bad input is refused before that.
class OpenedModel final : public tasks::Predictor {
 public:
  /// `request` has the model as model.pretrained. Fills in the parts of `query` that come from the task and
  /// the model, and throws InputError if it has a flag that does not apply.
  OpenedModel(config::Request request, tasks::Query query, bool reads_file);

  [[nodiscard]] const tasks::Task& task() const { return job_.task(); }
  [[nodiscard]] const tasks::Query& query() const { return query_; }
  /// Takes this rank's share of the GPUs or cores that `ranks` have. Collective over those.
  void open_device(const comm::World& ranks);

  at::Tensor run(const params::BatchShape& shape, std::span<const std::int32_t> inputs,
                 const at::Tensor& data, std::optional<std::int64_t> position,
                 params::KeyValueCache* key_values) override;
  at::Tensor token_logits(const params::BatchShape& shape, std::span<const std::int32_t> inputs,
                          std::span<const std::int32_t> rows) override;
  std::int64_t row_multiple() override { return device().runs_ahead() ? 64 : 1; }

 private:
  comm::Device& device();
  engine::Engine& engine();
  [[nodiscard]] at::Tensor checked(const at::Tensor& output) const;

  const comm::World alone_ = comm::World::alone();
  Job job_;
  tasks::Query query_;
  std::unique_ptr<comm::Device> device_;
  std::optional<LoadedJob> loaded_;
};

}  // namespace dstrain::job
