#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "config/options.h"

/// A validated config as plain values. Fields marked "at launch" depend on the data or the weights, and are
/// zero until `Settings` has been told about those.
namespace dstrain::config {

struct Batch {
  std::int64_t global = 0;        ///< train_batch_size
  std::int64_t micro = 0;         ///< train_micro_batch_size_per_gpu
  std::int64_t accumulation = 0;  ///< gradient_accumulation_steps

  bool operator==(const Batch&) const = default;
};

/// Without fp16 the scale is static and 1.
struct LossScale {
  bool dynamic = false;
  double initial = 1;
  double minimum = 1;
  std::int64_t window = 1000;
  std::int64_t hysteresis = 2;
  bool consecutive_hysteresis = false;

  bool operator==(const LossScale&) const = default;
};

struct Precision {
  DType parameters = DType::kFloat32;
  DType accumulation = DType::kFloat32;
  DType communication = DType::kFloat32;
  LossScale loss_scale;

  bool operator==(const Precision&) const = default;
};

struct Optimizer {
  enum class Type : std::uint8_t {
    kAdam,
    kSgd,
    kLamb,
    kLion,
    kAdagrad,
    kMuon,
    kOneBitAdam,
    kZeroOneAdam,
    kOneBitLamb,
  };
  Type type = Type::kAdam;
  double lr = 0;
  double weight_decay = 0;
  // Adam and its relatives. Under Muon they are those of the AdamW that updates what is not a matrix.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  bool bias_correction = true;
  bool decoupled_decay = true;
  // SGD, and for the momentum Muon
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  double adam_lr_share = 1;  ///< Muon: the rate of its AdamW, as a share of the scheduled one.
  // LAMB
  double max_coeff = 10;
  double min_coeff = 0.01;
  bool eps_inside_sqrt = false;

  bool operator==(const Optimizer&) const = default;
};

/// When and how a compressed optimizer stops sending whole gradients.
struct Compression {
  std::int64_t freeze_step = 100'000;  ///< var_freeze_step for 0/1 Adam.
  // 0/1 Adam
  std::int64_t var_update_scaler = 16;
  std::int64_t local_step_scaler = 32'678;
  std::int64_t local_step_clipper = 16;
  // 1-bit LAMB
  double coeff_beta = 0.9;
  double factor_max = 4;
  double factor_min = 0.5;
  double factor_threshold = 0.1;

  bool operator==(const Compression&) const = default;
};

struct Schedule {
  enum class Type : std::uint8_t { kConstant, kWarmup, kWarmupDecay, kWarmupCosine, kOneCycle, kRangeTest };

  struct Cycle {
    std::int64_t first_steps = 0;
    std::int64_t second_steps = 0;
    std::int64_t first_stairs = 0;
    std::int64_t second_stairs = 0;
    std::int64_t decay_steps = 0;
    double decay_lr_rate = 0;
    bool cycles_momentum = false;
    double min_momentum = 0;
    double max_momentum = 0;
    double decay_momentum_rate = 0;

    bool operator==(const Cycle&) const = default;
  };
  struct RangeTest {
    std::int64_t step_size = 0;
    double step_rate = 0;
    bool staircase = false;

    bool operator==(const RangeTest&) const = default;
  };

  Type type = Type::kConstant;
  double min_lr = 0;
  double max_lr = 0;  ///< The constant rate too.
  bool logarithmic_warmup = true;
  std::int64_t warmup_steps = 0;  ///< At launch, when it is a share of the run.
  std::int64_t total_steps = 0;   ///< At launch, when it is the run's length.
  double final_lr = 0;            ///< Where a cosine ends.
  Cycle cycle;
  RangeTest range_test;

  bool operator==(const Schedule&) const = default;
};

/// Where something is kept while the device is not using it.
struct Offload {
  enum class Device : std::uint8_t { kNone, kCpu, kNvme };
  Device device = Device::kNone;
  std::filesystem::path nvme_path;

  bool operator==(const Offload&) const = default;
};

struct Zero {
  int stage = 0;
  Offload optimizer;   ///< Master weights, moments and the reduced gradient. Never at stage 0.
  Offload parameters;  ///< Working weights. Only at stage 3, and only with `optimizer`.
  std::int64_t sub_group_size = 1'000'000'000;  ///< A limit on the elements of a shard that move at once.
  /// mics_shard_size: runs of this many ranks shard the model, and replicate each other. 0: all ranks shard.
  std::int64_t group_size = 0;

  bool operator==(const Zero&) const = default;
};

/// Streaming DiLoCo: workers train apart, and exchange their changes of weights a fragment at a time.
struct Diloco {
  std::int64_t workers = 1;
  std::int64_t inner_steps = 1;  ///< Between two exchanges of one fragment.
  double outer_lr = 1;
  double outer_momentum = 0;
  std::int64_t fragments = 1;
  int bits = 32;           ///< Of each value that is sent.
  std::int64_t delay = 0;  ///< Steps from sending a fragment to applying the result.

  bool operator==(const Diloco&) const = default;
};

struct Moe {
  enum class Noise : std::uint8_t { kNone, kJitter, kRSample };
  std::int64_t num_experts = 0;  ///< 0 for a dense model, which leaves the rest at these values.
  std::int64_t ep_size = 1;
  std::int64_t k = 1;
  std::int64_t every = 2;  ///< Layers every, 2 * every and so on, counted from 1, have experts.
  double capacity_factor = 1;
  double eval_capacity_factor = 1;
  std::int64_t min_capacity = 4;
  bool drop_tokens = true;
  Noise noise = Noise::kNone;
  bool use_rts = true;
  bool samples_second_expert = true;  ///< top2_2nd_expert_sampling
  bool use_residual = false;
  double aux_loss_coef = 0.01;

  bool operator==(const Moe&) const = default;
};

struct Lora {
  // The defaults are PEFT's.
  static constexpr std::int64_t kDefaultRank = 8;
  static constexpr double kDefaultAlpha = 8;
  static constexpr std::int64_t kMaxRank = 4096;

  std::int64_t rank = 0;  ///< 0 without LoRA, which leaves the rest at these values.
  double alpha = 0;
  double dropout = 0;
  bool use_rslora = false;
  std::vector<std::string> target_modules;  ///< Empty for every projection of a layer.
  std::vector<std::string> modules_to_save;

  [[nodiscard]] bool is_on() const { return rank > 0; }
  bool operator==(const Lora&) const = default;
};

struct Model {
  std::string name;
  std::string task;
  std::string head;                       ///< The kind of output that the task needs of the model.
  std::optional<std::string> pretrained;  ///< A folder or a hub name; none for random weights.
  std::vector<std::string> freeze;
  Lora lora;
  // The family sets the rest.
  Options options;
  Moe moe;
  /// The most tokens that a sample may have. 0 while the weights have yet to say.
  std::int64_t max_positions = std::numeric_limits<std::int64_t>::max();
  bool needs_weights_config = false;  ///< Whether only the weights' config.json can say what the model is.

  bool operator==(const Model&) const = default;
};

struct Data {
  std::vector<std::string> train;  ///< Files or folders, or just "synthetic".
  std::vector<std::string> eval;   ///< The same; empty for no evaluation.
  /// A folder or a hub name: data.tokenizer, else the weights, else the recipe's. None for the synthetic
  /// task's own.
  std::optional<std::string> tokenizer;
  std::optional<std::int64_t> max_examples;
  double eval_fraction = 0;  ///< The share of `train` that is held out, in place of `eval`. 0: none.
  std::filesystem::path cache_dir;
  bool require_cache = false;
  Options options;  ///< The task's.

  bool operator==(const Data&) const = default;
};

struct Train {
  enum class Device : std::uint8_t { kAuto, kCuda, kCpu };
  std::int64_t steps = 0;  ///< Attempted steps in the run. At launch, unless max_steps gives it.
  std::uint64_t seed = 0;
  std::int64_t eval_every = 0;       ///< 0: only at the end.
  std::int64_t eval_batch_size = 0;  ///< Samples in one evaluation pass of one rank.
  std::string best_metric;           ///< The score by which the best evaluation is chosen.
  std::int64_t patience = 0;         ///< Evaluations without a new best that end the run. 0: never.
  Device device = Device::kAuto;
  bool deterministic = false;
  std::filesystem::path output_dir;
  bool overwrite = false;  ///< train.resume is "overwrite".
  double timeout_s = 0;
  std::optional<std::filesystem::path> init_from;
  std::int64_t stop_after_step = 0;  ///< 0: never.
  double time_limit_s = 0;           ///< 0: none.

  bool operator==(const Train&) const = default;
};

struct Checkpoints {
  bool enabled = true;           ///< If so, one is also written when the run ends or is interrupted.
  std::int64_t every_steps = 0;  ///< 0: not by steps.
  double every_s = 0;            ///< 0: not by time.
  std::int64_t keep_last = 2;
  std::int64_t keep_every = 0;  ///< Those at a multiple of this step are never removed. 0: none.

  bool operator==(const Checkpoints&) const = default;
};

struct Monitors {
  struct Flops {
    bool enabled = false;
    std::int64_t profile_step = 1;
    bool detailed = true;
    std::optional<std::filesystem::path> output_file;

    bool operator==(const Flops&) const = default;
  };
  struct Collectives {
    bool enabled = false;
    bool verbose = false;
    /// DeepSpeed's names of the kinds to report, if not all.
    std::optional<std::vector<std::string>> only;

    bool operator==(const Collectives&) const = default;
  };

  /// Folders, if they are enabled.
  std::optional<std::filesystem::path> tensorboard;
  std::optional<std::filesystem::path> csv;
  bool wall_clock_breakdown = false;
  Flops flops;
  Collectives collectives;

  bool operator==(const Monitors&) const = default;
};

/// Switches for tests, benchmarks and bug hunts. Only the injected faults change a run's result.
struct Debug {
  bool force_collectives = false;  ///< Use double buffers and collectives even in a group of one.
  bool overlap = true;             ///< False: wait for each collective as soon as it is issued.
  bool cuda_graphs = true;
  std::string variant = "fastest";  ///< Or one to force: see tuning::Tuner.
  bool mimic_gpu = false;           ///< Run the CPU with a GPU's rounded shapes, warm-up and late results.
  bool poison_buffers = false;      ///< Fill buffers with NaN whenever their content is not needed.
  std::int64_t collective_delay_ms = 0;
  std::int64_t fault_rank = 0;               ///< The rank on which the faults below are injected.
  std::vector<std::int64_t> overflow_steps;  ///< Steps whose gradient gets an infinity.
  std::int64_t error_step = 0;               ///< The step that throws an error; 0 for none.
  std::int64_t drift_step = 0;               ///< The step after which one master weight is changed.
  bool wrong_gradient = false;               ///< Double one block's gradient, on every rank.
  int signal = 0;                            ///< A signal that the rank sends itself,
  std::string signal_point;                  ///< at this named point,
  std::int64_t signal_step = 0;              ///< in this step or the first later one that gets there.
  bool log_samples = false;                  ///< Put each step's sample numbers in metrics.jsonl.

  bool operator==(const Debug&) const = default;
};

struct Config {
  Batch batch;
  Precision precision;
  Optimizer optimizer;
  std::optional<Compression> compression;  ///< Set for the three compressed optimizers.
  std::optional<Diloco> diloco;
  Schedule schedule;
  double gradient_clipping = 0;  ///< 0: off.
  std::int64_t steps_per_print = 0;
  Zero zero;
  bool recomputes = false;  ///< Keep only each block's input, and run it again in backward.
  Model model;
  Data data;
  Train train;
  Checkpoints checkpoints;
  Monitors monitors;
  Debug debug;

  bool operator==(const Config&) const = default;
};

/// Whether the run may write a checkpoint. Even with train.save_every 0, it saves at train.stop_after_step
/// and at its time limit.
inline bool may_save(const Config& config) {
  return config.checkpoints.enabled || config.train.stop_after_step > 0 || config.train.time_limit_s > 0;
}

/// Whether a save first takes a snapshot of masters and moments in host memory, and writes that while
/// training goes on. Offloaded state is written from where it is: the page cache then serves as the snapshot,
/// and unlike a second copy of the state, the system can take it back.
inline bool saves_from_snapshot(const Config& config, bool on_gpu) {
  return (on_gpu || config.debug.mimic_gpu) && config.zero.optimizer.device == Offload::Device::kNone;
}

}  // namespace dstrain::config
