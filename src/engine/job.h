#pragma once

#include <memory>
#include <optional>

#include "checkpoint/pretrained.h"
#include "comm/world.h"
#include "config/settings.h"
#include "models/model.h"
#include "tasks/task.h"

namespace dstrain::engine {

/// A config joined to its data and weights, all checked. Opening one starts no GPU and makes no tensor, so a
/// bad input is found in seconds, however large the model.
class Job {
 public:
  enum class Purpose : std::uint8_t {
    kTrain,
    kEvaluate,  ///< Needs no training data, and every tensor from the weights.
    kPrepare,   ///< Needs only the data and the tokenizer.
    kPlan,      ///< Uses what is at hand and quick to read, and makes `assumptions` about the rest.
  };

  /// Collective. Throws InputError on all ranks if any finds a fault.
  Job(const comm::World& world, config::Settings settings, Purpose purpose, const data::CacheRequest& cache);

  [[nodiscard]] const config::Settings& settings() const { return settings_; }
  [[nodiscard]] config::Settings& settings() { return settings_; }
  [[nodiscard]] const config::Config& config() const { return settings_.config(); }
  [[nodiscard]] const tasks::Task& task() const { return *task_; }
  [[nodiscard]] models::Model& model() { return model_; }
  [[nodiscard]] const models::Model& model() const { return model_; }
  /// Those of train.init_from, or else of model.pretrained. Null for random weights, and where the run's own
  /// checkpoints stand in for them.
  [[nodiscard]] const checkpoint::PretrainedWeights* weights() const { return weights_.get(); }
  /// The config.json beside the weights, if there is one. A plan does not keep it.
  [[nodiscard]] const std::optional<models::HubConfig>& weights_config() const { return weights_config_; }
  [[nodiscard]] std::int64_t parameter_count() const { return model_.parameter_count(); }
  /// The model's tensors as a weights file lists them.
  [[nodiscard]] std::vector<checkpoint::TensorSpec> stored_tensors() const;
  [[nodiscard]] const std::vector<std::string>& assumptions() const { return assumptions_; }

  /// Writes what a model's folder has besides the weights: config.json and the tokenizer.
  void describe_model_in(const fs::path& folder) const;

  /// A line that says how the training samples differ from those of an earlier launch in train.output_dir,
  /// which recorded the `fingerprint`. None if they are the same. Fingerprints of earlier releases count too.
  [[nodiscard]] std::optional<std::string> change_of_samples(const std::string& fingerprint) const;

  /// Keeps what an earlier launch, whose resolved config this is, settled for the whole run.
  void continue_run(const fs::path& earlier_config);
  /// Settles a micro-batch that was left open.
  void set_micro_batch(std::int64_t size) { settings_.set_micro_batch(size); }

 private:
  /// What stands in for model.pretrained under train.init_from, or once the folder that it names is gone.
  struct Origin {
    fs::path checkpoint;
    bool is_own = false;  ///< The run's own, of which only the sizes are wanted here.
  };

  void find_origin(const comm::World& world);
  void open(Purpose purpose, const data::CacheRequest& cache);
  void open_for_plan(const data::CacheRequest& cache);
  [[nodiscard]] std::optional<fs::path> find_model_sizes();
  void open_data_if_at_hand(tasks::TaskRequest request);
  void refuse_disagreement(const comm::World& world) const;
  [[nodiscard]] std::optional<fs::path> find_weights(Purpose purpose) const;
  std::optional<models::HubConfig> adapt_settings_to(const fs::path& weights);
  void open_data(Purpose purpose, const data::CacheRequest& cache);
  void build_model(const models::ModelInputs& inputs, Purpose purpose);
  void match_weights(const fs::path& folder, Purpose purpose);
  void refuse_other_architecture(const fs::path& folder) const;

  config::Settings settings_;
  std::optional<Origin> origin_;
  fs::path own_checkpoint_;  ///< Empty unless this is training, and the run has one.
  std::unique_ptr<tasks::Task> task_;
  models::Model model_;
  std::unique_ptr<checkpoint::PretrainedWeights> weights_;
  std::optional<models::HubConfig> weights_config_;
  std::vector<std::string> assumptions_;
};

}  // namespace dstrain::engine
