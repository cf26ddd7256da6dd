#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "config/catalog.h"
#include "config/config.h"

namespace dstrain::config {

/// What the command line asks for.
struct Request {
  std::vector<std::string> files;      ///< Each --config, in order.
  std::vector<std::string> overrides;  ///< Each --set, "dotted.key=value", applied in order after the files.
  /// The ranks that will train. Without it: the count that the batch triple implies, else 1.
  std::optional<std::int64_t> ranks;
  bool strict = false;  ///< Every unknown key is an error.
};

/// The shape of pretrained weights, as their config.json gives it.
struct ModelSizes {
  std::int64_t layers = 0;
  std::int64_t hidden = 0;
  std::int64_t heads = 0;
  std::int64_t ffn = 0;
  std::int64_t max_positions = 0;
  bool pre_layer_norm = false;
  /// Weights with experts fix `num_experts`, `every` and `use_residual`, and supply the defaults of `k`,
  /// `drop_tokens`, `eval_capacity_factor` and `min_capacity`. Dense weights fix nothing.
  Moe moe;
  std::vector<double> dropouts;  ///< One for each kind of place where the model drops.
};

/// Hashes of the keys that define the experiment, as far as the config alone decides them.
struct Fingerprints {
  std::uint64_t folder = 0;                ///< All of them, and the run's length.
  std::uint64_t first_release_folder = 0;  ///< As version 0.1.0 took it: paths as spelt, and no length.
  std::uint64_t settings = 0;              ///< `folder` without what the next three cover.
  std::uint64_t length = 0;
  std::uint64_t data_paths = 0;
  std::uint64_t weights_paths = 0;
};

/// The inputs that are known to hold what an earlier launch's did, and so may lie anywhere.
struct SameContent {
  bool data = false;
  bool weights = false;
};

/// In seconds. `Checkpoints::every_s` has it while train.save_every_s is left open.
inline constexpr double kLongestSaveInterval = 1800;

/// The keys about saving in a run's config.resolved.json, for `Settings::keep_saving`. Throws InputError if
/// the file is unreadable.
std::string saving_keys_of(const std::filesystem::path& earlier);

/// A validated config that remembers where each value came from.
///
/// Some values wait for the weights and the data. Call `adopt_model_sizes` (when there are weights) before
/// reading the data, then `set_training_samples`. Both update `config()` in place and may add warnings.
class Settings {
 public:
  /// Reads only the config files and the environment. Throws one InputError that lists every mistake.
  Settings(const Request& request, const Catalog& catalog);
  Settings(const Settings& other);
  Settings& operator=(const Settings&) = delete;
  Settings(Settings&& other) noexcept;
  Settings& operator=(Settings&& other) noexcept;
  ~Settings();

  [[nodiscard]] const Config& config() const;

  /// Launch-time calls only append, so a caller can print the new ones.
  [[nodiscard]] const std::vector<std::string>& warnings() const;

  /// A few lines for the log: what the recipe filled, the keys that have no effect, and what a continued run
  /// keeps.
  [[nodiscard]] std::vector<std::string> notes() const;

  /// What `check` prints: every value with its class and origin. Ends in a newline.
  [[nodiscard]] std::string describe() const;

  /// A config file that resolves to this config. What is not known yet is "auto". Ends in a newline.
  [[nodiscard]] std::string to_json() const;
  /// `to_json`, for keeping with a run's results: it runs on any number of ranks, and never overwrites them.
  [[nodiscard]] std::string to_saved_json() const;

  /// Where an honoured key's value came from, for messages: "job.json:3", "--set", "the bert-base recipe".
  [[nodiscard]] std::string origin_of(std::string_view key) const;
  /// Whether the user gave the key a value.
  [[nodiscard]] bool is_given(std::string_view key) const;
  /// Whether the key is still "auto".
  [[nodiscard]] bool is_left_open(std::string_view key) const;

  /// Says that this continues the run whose config.resolved.json is `earlier`, at any time before
  /// `set_micro_batch`. What this config leaves open then stays as the run began: the batch size, which is
  /// split afresh over the ranks, the precision and the length of the warm-up. `notes()` says so where it
  /// matters. Throws InputError if the file is unreadable or the batch does not divide by the ranks.
  void continue_run(const std::filesystem::path& earlier);

  /// Says that the run was told how to save by `saving_keys`. What this config does not say of that stays.
  /// Returns a line for the log about each key that it changes.
  std::vector<std::string> keep_saving(const std::string& saving_keys);

  /// Fills the sizes that the config left open, and shrinks the recipe's data.max_length to fit. Throws
  /// InputError, naming `source`, if the config contradicts the weights or they cannot be trained.
  void adopt_model_sizes(const ModelSizes& sizes, const std::string& source);

  /// Says that model.pretrained has no tokenizer, so that the recipe's or the synthetic task's is used.
  void do_without_weights_tokenizer();

  [[nodiscard]] const Fingerprints& fingerprints() const;
  /// The folder that a fingerprint names for this model and task.
  [[nodiscard]] std::filesystem::path default_folder(std::uint64_t fingerprint) const;
  /// Settles a train.output_dir that was not given.
  void use_folder(const std::filesystem::path& folder);

  /// Whether the micro-batch size was left "auto" with more than one to choose from. Until `set_micro_batch`,
  /// `config()` has the largest: a rank's whole share of the batch.
  [[nodiscard]] bool leaves_micro_batch_open() const;
  /// `size` divides a rank's share of the batch.
  void set_micro_batch(std::int64_t size);

  /// Fixes the run's length and the schedule. `count` is the samples in one epoch, and is positive.
  void set_training_samples(std::int64_t count);

  /// One line for each key that defines the experiment and has another value in an earlier run's
  /// config.resolved.json. The run may grow, and its decay with it. It may shrink as far as `steps_done`, if
  /// that is known and the schedule stays as it is. Call it after the launch-time calls. These three throw
  /// InputError if the file is unreadable.
  [[nodiscard]] std::vector<std::string> differences_from(const std::filesystem::path& earlier,
                                                          std::optional<std::int64_t> steps_done = {},
                                                          SameContent same = {}) const;
  /// Whether it asks for as many epochs, or steps, as that run did.
  [[nodiscard]] bool has_length_of(const std::filesystem::path& earlier) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace dstrain::config
