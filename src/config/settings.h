#pragma once

#include <algorithm>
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
  std::int64_t hosts = 1;  ///< That they are on.
  bool strict = false;     ///< Every unknown key is an error.
};

/// What a launch finds out that the config alone does not say.
struct LaunchFacts {
  std::optional<Weights> weights;
  bool weights_lack_tokenizer = false;           ///< If so, the recipe's or the synthetic data's is used.
  std::optional<std::int64_t> training_samples;  ///< In one epoch. They fix the run's length and schedule.
  std::optional<std::filesystem::path> folder;   ///< For a train.output_dir that was not given.
  /// The config.resolved.json of the run that this one continues. What the config leaves open then stays as
  /// the run began: the batch size, which is split afresh over the ranks, the precision and the length of the
  /// warm-up. `Settings::notes` says so where it matters.
  std::optional<std::filesystem::path> earlier_config;
  /// For a micro-batch size that was left open. It divides a rank's share of the batch.
  std::optional<std::int64_t> micro_batch;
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

/// Seconds between checkpoints where the config does not say. A save holds training up for `stall_s`, which
/// is to be 1% of the run's time, and goes on in the background for `duration_s`, which is to be 10%.
constexpr double automatic_save_interval(double stall_s, double duration_s) {
  return std::clamp(std::max(100 * stall_s, 10 * duration_s), 120.0, kLongestSaveInterval);
}

/// The keys about saving in a run's config.resolved.json, for `Settings::keep_saving`. Throws InputError if
/// the file is unreadable.
std::string saving_keys_of(const std::filesystem::path& earlier);

/// A validated config that remembers where each value came from. It is a function of the request and of the
/// `LaunchFacts` known so far: values that wait for a fact are "auto" until it is added.
class Settings {
 public:
  /// Reads the config files, the environment and, if they name no model, its weights' config.json. Throws one
  /// InputError that lists every mistake. `catalog` must outlive it.
  Settings(const Request& request, const Catalog& catalog);
  Settings(const Settings& other);
  Settings& operator=(const Settings&) = delete;
  Settings(Settings&& other) noexcept;
  Settings& operator=(Settings&& other) noexcept;
  ~Settings();

  [[nodiscard]] const Config& config() const;

  /// Adds the facts that are set, in any order, and resolves the config again. It updates `config()` in
  /// place. Throws InputError, and changes nothing, if they contradict the config or a file is unreadable.
  void add(const LaunchFacts& facts);

  /// `add` only appends to them, so a caller can print the new ones.
  [[nodiscard]] const std::vector<std::string>& warnings() const;

  /// A few lines for the log: what the recipe filled, the keys that have no effect, and what a continued run
  /// keeps.
  [[nodiscard]] std::vector<std::string> notes() const;

  /// What `check` prints: values with their origins, and then the user's keys that are not honoured. Unless
  /// it shows `all` values, they are the user's and the few that outline a job. Ends in a newline.
  [[nodiscard]] std::string describe(bool all = true) const;

  /// A config file that resolves to this config. What is not known yet is "auto". Ends in a newline.
  [[nodiscard]] std::string to_json() const;
  /// `to_json`, for keeping with a run's results: it runs on any number of ranks, and never overwrites them.
  [[nodiscard]] std::string to_saved_json() const;

  /// Where an honoured key's value came from, for messages: "job.json:3", "--set", "the bert-base recipe".
  [[nodiscard]] std::string origin_of(std::string_view key) const;
  /// Whether the user gave the key a value.
  [[nodiscard]] bool is_given(std::string_view key) const;
  /// Whether the user wrote the key and nothing has read it, so that it has no effect.
  [[nodiscard]] bool is_unread(std::string_view key) const;
  /// Whether the key is still "auto".
  [[nodiscard]] bool is_left_open(std::string_view key) const;
  /// The value that an honoured key has now, or null if nothing has read it.
  [[nodiscard]] const Node* value_of(std::string_view key) const;

  /// Says that the run was told how to save by `saving_keys`. What this config does not say of that stays.
  /// Returns a line for the log about each key that it changes.
  std::vector<std::string> keep_saving(const std::string& saving_keys);

  [[nodiscard]] const Fingerprints& fingerprints() const;
  /// The folder that a fingerprint names for this model and task.
  [[nodiscard]] std::filesystem::path default_folder(std::uint64_t fingerprint) const;

  /// Whether the micro-batch size was left "auto" with more than one to choose from. Until it is added,
  /// `config()` has the largest: a rank's whole share of the batch.
  [[nodiscard]] bool leaves_micro_batch_open() const;

  /// One line for each key that defines the experiment and has another value in an earlier run's
  /// config.resolved.json. The run may grow, and its decay with it. It may shrink as far as `steps_done`, if
  /// that is known and the schedule stays as it is. Call it once the facts are in. These two throw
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
