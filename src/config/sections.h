#pragma once

#include "config/settings.h"

/// Each function reads one part of a Config and reports the rules between keys that it breaks. After an error
/// it carries on, so that the user sees them all; its result is then not used.
namespace dstrain::config {

constexpr std::string_view kWrittenFor = "train.resolved_for_ranks";
constexpr std::string_view kGroupSize = "zero_optimization.mics_shard_size";
constexpr std::string_view kWarmupSteps = "scheduler.params.warmup_num_steps";

/// The defaults that decide what DiLoCo sends, and when.
constexpr Diloco kUsualDiloco{.inner_steps = 80, .fragments = 4, .bits = 4, .delay = 2};

/// Whether train.patience could run out within a round, while the shared weights stand still.
inline bool is_too_impatient(const Train& train, const Diloco& diloco) {
  return train.patience > 0 && train.eval_every > 0 &&
         train.patience <= (diloco.inner_steps + diloco.delay - 1) / train.eval_every;
}

/// What a run that is being continued began with.
struct EarlierRun {
  std::int64_t batch_size = 0;
  DType precision = DType::kFloat32;
  std::int64_t steps = 0;
  std::optional<std::int64_t> warmup_steps;
  Node config;  ///< All of its config.resolved.json.
};

/// What model.name and model.task name. Null where they are refused.
struct Choice {
  const FamilySchema* family = nullptr;
  const TaskSchema* task = nullptr;
};

/// Reads the general keys of `model`, and gives `values` the recipe, so it comes first.
Choice choose_model(Values& values, const Catalog& catalog, Model& model);

/// Has the family read its own keys, and refuses those of other families.
void read_model_options(Values& values, const Catalog& catalog, const ModelContext& context, Model& model);

Data read_data(Values& values, const Model& model, const TaskSchema* task, bool weights_have_tokenizer);

/// `fitted_micro` is the answer to an "auto" micro-batch size, and is absent before launch.
Batch read_batch(Values& values, std::optional<std::int64_t> ranks, std::optional<std::int64_t> fitted_micro,
                 const std::optional<EarlierRun>& earlier);

/// The rank count, if all three keys of the batch were given and agree on one.
std::optional<std::int64_t> implied_ranks(const Values& values, const Batch& batch);

/// In ascending order.
std::vector<std::int64_t> divisors(std::int64_t number);

/// The stage, and what is offloaded. Offload that the stage does not have is dropped, with a warning.
Zero read_zero(Values& values);

// These two divide the ranks, if those are known. They need the batch, the model and the stage of `config`,
// and the second its workers too.
std::optional<Diloco> read_diloco(Values& values, const Config& config, std::optional<std::int64_t> ranks,
                                  std::int64_t hosts);
std::int64_t read_group_size(Values& values, const Config& config, std::optional<std::int64_t> ranks);

bool read_recomputes(Values& values);

Precision read_precision(Values& values, const Zero& zero, const std::optional<EarlierRun>& earlier);

/// The type of "optimizer" or "scheduler". Refuses the parameters that belong to other types.
std::string read_type(Values& values, const std::string& section);

Optimizer read_optimizer(Values& values);

/// The key that `optimizer.lr` came from.
std::string_view rate_key(const Values& values, const Optimizer& optimizer);

/// Here and below, `run_steps` is 0 until the run's length is known.
std::optional<Compression> read_compression(Values& values, const Optimizer& optimizer, const Zero& zero,
                                            std::int64_t run_steps);

Schedule read_schedule(Values& values, const Optimizer& optimizer, std::int64_t run_steps,
                       const std::optional<EarlierRun>& earlier);

/// All but `output_dir`, which follows from the other sections.
Train read_train(Values& values, const Batch& batch, std::optional<std::int64_t> samples);

/// Adds train.best_metric and train.patience, once the data and the rest of `train` are read.
void read_model_choice(Values& values, const TaskSchema* task, Config& config);

Checkpoints read_checkpoints(Values& values);

Monitors read_monitors(Values& values, const Train& train);

Debug read_debug(Values& values, std::optional<std::int64_t> ranks);

// In fingerprint.cpp.

/// What a key that defines the experiment names by its path, if anything.
enum class Input : std::uint8_t { kNone, kData, kWeights };
Input input_named_by(std::string_view key);

/// `value` as one line, with each path in it spelt one way: `./a//b/` and `$PWD/a/b` are `a/b`.
std::string with_plain_paths(Node value);

/// Values at their default are left out, so that a release that adds a key keeps every run's folder.
Fingerprints fingerprints_of(const Values& values);

/// runs/<model>-<task>-<8 digits>
std::filesystem::path default_folder(const Model& model, std::uint64_t fingerprint);

/// Everything that a Config follows from.
struct Inputs {
  Validated user;
  const Catalog* catalog = nullptr;
  std::optional<std::int64_t> ranks;
  std::int64_t hosts = 1;
  LaunchFacts facts;
  std::optional<EarlierRun> earlier;  ///< Read from `facts.earlier_config`.
  /// Those from before launch, which stand for the run whatever is learnt later.
  std::optional<Fingerprints> fingerprints;
};

struct Resolution {
  Config config;
  Decisions decisions;
  std::vector<std::string> notes;
  Fingerprints fingerprints;
};

/// Reads all the sections, and so decides every honoured key.
Resolution resolve(const Inputs& inputs, Report& report);

}  // namespace dstrain::config
