#pragma once

#include <memory>
#include <optional>

#include "checkpoint/pretrained.h"
#include "comm/world.h"
#include "config/settings.h"
#include "job/sources.h"
#include "lora/adapter_folder.h"
#include "models/family.h"
#include "tasks/task.h"

namespace dstrain::job {

inline constexpr const char* kGenerationConfigFile = "generation_config.json";

/// A config joined to its task, its model and the model's starting weights, all checked. Opening one starts
/// no GPU and makes no tensor, so a bad input is found in seconds, however large the model.
class Job {
 public:
  // These four are collective, and throw InputError on all ranks if any finds a fault.
  static Job for_training(const comm::World& world, config::Settings settings,
                          const data::CacheRequest& cache);
  /// Reads no training data, and needs every tensor from the weights.
  static Job for_evaluation(const comm::World& world, config::Settings settings,
                            const data::CacheRequest& cache);
  /// Opens the task alone, which needs no weights. The model stays empty.
  static Job for_data(const comm::World& world, config::Settings settings, const data::CacheRequest& cache);
  /// Uses what is at hand and quick to read, and makes `assumptions` about the rest.
  static Job for_plan(const comm::World& world, config::Settings settings, const data::CacheRequest& cache);

  [[nodiscard]] const config::Settings& settings() const { return settings_; }
  [[nodiscard]] config::Settings& settings() { return settings_; }
  [[nodiscard]] const config::Config& config() const { return settings_.config(); }
  [[nodiscard]] const tasks::Task& task() const { return *task_; }
  [[nodiscard]] models::Model& model() { return model_; }
  [[nodiscard]] const models::Model& model() const { return model_; }
  /// Those of train.init_from, or else of model.pretrained. Null for random weights, and where the run's own
  /// checkpoints stand in for them. Under LoRA they are the base.
  [[nodiscard]] const checkpoint::PretrainedWeights* weights() const { return weights_.get(); }
  /// Those of train.init_from under LoRA. Null where `weights` would be.
  [[nodiscard]] const checkpoint::PretrainedWeights* adapter_weights() const {
    return adapter_weights_.get();
  }
  /// The config.json beside the weights, if there is one.
  [[nodiscard]] const std::optional<models::HubConfig>& weights_config() const { return inputs_.pretrained; }
  [[nodiscard]] std::int64_t parameter_count() const { return model_.parameter_count(); }
  /// The model's tensors as a whole model's file lists them, and so without adapters.
  [[nodiscard]] std::vector<checkpoint::TensorEntry> stored_tensors() const;
  /// Those that the run saves, which leave out LoRA's base.
  [[nodiscard]] std::vector<checkpoint::TensorEntry> saved_tensors() const;
  [[nodiscard]] const std::vector<std::string>& assumptions() const { return assumptions_; }

  /// Throws InputError if a new run may not start from these inputs. A run that an earlier release began from
  /// them may still go on, so where train.output_dir holds a run, opening the job leaves this to its start.
  void refuse_unless_fit_to_start() const;

  /// Writes what a model's folder has besides the weights: config.json, the tokenizer's files and any
  /// generation_config.json. Under LoRA the adapter's configs take the place of the first. For the leader.
  void describe_model_in(const fs::path& folder) const;
  /// The contents of the same files, by name, for the model that the starting adapter merges into.
  [[nodiscard]] std::map<std::string, std::string> merged_model_files() const;
  /// Throws InputError if `adapter` was trained on another base than the job's. For the leader.
  void refuse_other_base(const lora::AdapterFolder& adapter) const;

  /// A line that says how the training samples differ from those of an earlier launch in train.output_dir,
  /// which recorded the `fingerprint`. None if they are the same. Fingerprints of earlier releases count too.
  [[nodiscard]] std::optional<std::string> change_of_samples(const std::string& fingerprint) const;

  /// Keeps what an earlier launch, whose resolved config this is, settled for the whole run.
  void continue_run(const fs::path& earlier_config);
  /// Settles a micro-batch that was left open.
  void set_micro_batch(std::int64_t size) { settings_.add({.micro_batch = size}); }

 private:
  Job(config::Settings settings, const data::CacheRequest& cache, Sources sources);

  void refuse_new_run(const std::string& reason);
  [[nodiscard]] bool had_samples_in_first_release(const std::string& fingerprint) const;

  // The steps of opening, in job_open.cpp.
  void open_on_all_ranks(const comm::World& world, const std::function<void()>& open);
  void refuse_disagreement(const comm::World& world) const;
  std::optional<fs::path> open_task_and_model(const comm::World& world, bool with_training_data);
  void require_tokenizer(const fs::path& weights);
  void require_sizes(const fs::path& weights);
  void read_weights_config(const fs::path& weights);
  void use_weights_config(const models::HubConfig& hub);
  [[nodiscard]] tasks::TaskRequest task_request(std::optional<fs::path> tokenizer,
                                                bool with_training_data) const;
  std::optional<fs::path> open_task(bool with_training_data);
  void describe_tokenizer(const std::optional<fs::path>& weights, const std::optional<fs::path>& tokenizer);
  // In job_model.cpp.
  void build_model();
  void announce_model() const;
  void refuse_if_all_frozen() const;
  void match_weights(const fs::path& folder);
  [[nodiscard]] std::vector<std::string> classes_of(const std::optional<models::HubConfig>& weights) const;
  void renew_head_for_other_classes(const std::optional<models::HubConfig>& weights,
                                    std::span<checkpoint::TensorEntry> wanted) const;
  void refuse_other_architecture(const fs::path& folder) const;
  // In job_lora.cpp.
  void open_adapter();
  void identify_base(const std::optional<fs::path>& base);
  void match_adapter();
  void match_adapter_weights(const lora::AdapterFolder& adapter,
                             std::span<const checkpoint::TensorEntry> wanted);
  void refuse_untrained_tokens(const fs::path& base);
  void describe_adapter_in(const fs::path& folder, models::HubConfig::Draft draft) const;
  // In job_plan.cpp.
  [[nodiscard]] std::optional<fs::path> find_model_sizes();
  void open_task_if_at_hand(tasks::TaskRequest request);

  config::Settings settings_;
  data::CacheRequest cache_;
  Sources sources_;
  std::size_t warnings_shown_;   ///< Of the settings.
  bool folder_has_run_ = false;  ///< Whether this is training, and may be continuing an earlier launch.
  std::string unfit_to_start_;   ///< Why only such a run may use these inputs, if that is so.
  std::unique_ptr<tasks::Task> task_;
  models::Model model_;
  std::unique_ptr<checkpoint::PretrainedWeights> weights_;
  models::ModelInputs inputs_;
  std::optional<std::string> generation_config_;
  std::vector<std::string> assumptions_;
  // Under LoRA.
  std::optional<lora::AdapterFolder> adapter_;  ///< That the job starts from.
  std::unique_ptr<checkpoint::PretrainedWeights> adapter_weights_;
  std::vector<std::string> new_tensors_;  ///< Those that the base lacks.
  std::optional<std::string> base_name_;  ///< Only the leader has these two.
  std::string base_fingerprint_;
};

/// What is wrong if the config leaves open whether to start from random weights or from the hub's, for a
/// model where either is often meant.
std::optional<std::string> open_choice_of_weights(const config::Settings& settings);

/// Whether train.output_dir holds a run that this config is not told to overwrite.
bool may_continue_a_run(const config::Train& train);

}  // namespace dstrain::job
