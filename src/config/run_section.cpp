#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstring>

#include "base/text.h"
#include "config/key_table.h"
#include "config/sections.h"

namespace dstrain::config {
namespace {

std::int64_t read_steps(Values& values, const Batch& batch, std::optional<std::int64_t> samples) {
  if (values.given("train.epochs") != nullptr) values.drop_recipe("train.max_steps");
  if (values.stated("train.max_steps") != nullptr) return values.take("train.max_steps").integer();
  const double epochs = values.take("train.epochs").number;
  if (!samples) {
    values.defer("train.max_steps", "train.epochs of the data");
    return 0;
  }
  const std::int64_t steps_an_epoch = (*samples + batch.global - 1) / batch.global;
  // Without the nudge, 0.1 x 30 steps would round up to 4.
  const double steps = std::ceil(epochs * static_cast<double>(steps_an_epoch) * (1 - 1e-14));
  if (const double most = values.keys().at("train.max_steps").rule.max; steps > most) {
    values.refuse("train.epochs",
                  fmt::format("which makes more steps than the limit of {}. Use fewer.", most));
    return 0;
  }
  return values
      .derive("train.max_steps", Node::of_real(steps), fmt::format("train.epochs x {} steps", steps_an_epoch))
      .integer();
}

bool read_deterministic(Values& values) {
  constexpr std::string_view kOwn = "train.deterministic";
  constexpr std::string_view kDeepSpeeds = "deterministic_mode";
  if (values.given(kDeepSpeeds) == nullptr) return values.take(kOwn).flag;
  const Node asked = values.take(kDeepSpeeds);
  const bool is_on = values.take_or(kOwn, asked, fmt::format("follows {}", kDeepSpeeds)).flag;
  if (asked.flag && !is_on) values.warn(kDeepSpeeds, fmt::format("but {} shadows it.", values.cite(kOwn)));
  return is_on;
}

/// By number, or by name with or without its SIG. 0 for none.
int read_signal(Values& values) {
  const std::string asked = ascii_lower(values.take("debug.signal").text);
  if (asked.empty() || asked == "0") return 0;
  for (int number = 1; number < NSIG; ++number) {
    const char* abbreviation = sigabbrev_np(number);
    if (abbreviation == nullptr) continue;
    const std::string name = ascii_lower(abbreviation);
    if (asked == name || asked == "sig" + name || asked == fmt::to_string(number)) return number;
  }
  values.refuse("debug.signal", "which is no signal. Use a name such as SIGTERM, or its number.");
  return 0;
}

/// `section` is "tensorboard" or "csv_monitor".
std::optional<std::filesystem::path> read_monitor_folder(Values& values, const std::string& section,
                                                         const Train& train) {
  if (!values.take(section + ".enabled").flag) return std::nullopt;
  const std::filesystem::path parent = values.take(section + ".output_path").text;
  return (parent.empty() ? train.output_dir / section : parent) / values.take(section + ".job_name").text;
}

Monitors::Flops read_flops(Values& values) {
  if (!values.take("flops_profiler.enabled").flag) return {};
  Monitors::Flops flops{.enabled = true,
                        .profile_step = values.take("flops_profiler.profile_step").integer(),
                        .detailed = values.take("flops_profiler.detailed").flag};
  if (const std::string& file = values.take("flops_profiler.output_file").text; !file.empty())
    flops.output_file = file;
  return flops;
}

Monitors::Collectives read_collectives(Values& values) {
  if (!values.take("comms_logger.enabled").flag) return {};
  Monitors::Collectives collectives{.enabled = true, .verbose = values.take("comms_logger.verbose").flag};
  if (!values.take("comms_logger.prof_all").flag)
    collectives.only = values.take_texts("comms_logger.prof_ops");
  return collectives;
}

}  // namespace

Train read_train(Values& values, const Batch& batch, std::optional<std::int64_t> samples) {
  Train train{
      .steps = read_steps(values, batch, samples),
      .seed = static_cast<std::uint64_t>(values.take("train.seed").integer()),
      .eval_every = values.take("train.eval_every").integer(),
      .eval_batch_size = values.take("train.eval_batch_size").integer(),
      .deterministic = read_deterministic(values),
      .overwrite = values.take("train.resume").text == "overwrite",
      .timeout_s = values.take("train.timeout_s").number,
      .stop_after_step = values.take("train.stop_after_step").integer(),
      .time_limit_s = values.take("train.time_limit_s").number,
  };
  if (const Node& start = values.take("train.init_from"); start.is(Node::Kind::kText))
    train.init_from = start.text;
  if (const std::string& device = values.take("train.device").text; device != "auto") {
    train.device = device == "cpu" ? Train::Device::kCpu : Train::Device::kCuda;
  }
  return train;
}

void read_model_choice(Values& values, const TaskSchema* task, Config& config) {
  constexpr std::string_view kMetric = "train.best_metric";
  constexpr std::string_view kPatience = "train.patience";
  Train& train = config.train;
  train.patience = values.take(kPatience).integer();
  if (train.patience > 0 && train.eval_every == 0 && !values.is_refused("train.eval_every"))
    values.refuse(kPatience, "but the run is evaluated only at its end. Set train.eval_every.");
  if (train.patience > 0 && config.data.eval.empty() && config.data.eval_fraction == 0 &&
      !values.is_refused("data.eval"))
    values.refuse(kPatience, "but there is no evaluation data. Set data.eval or data.eval_fraction.");
  if (task == nullptr) return;

  std::vector<std::string> names(task->scores.size());
  std::ranges::transform(task->scores, names.begin(), &Score::name);
  if (const Node* given = values.given(kMetric);
      given != nullptr && std::ranges::count(names, given->text) == 0)
    values.refuse(kMetric, fmt::format("which is no score of {}. Use one of {}.", task->name, join(names)));
  if (train.eval_every > 0)
    train.best_metric = values.take_or(kMetric, Node::of_text(names.front()), "the task's").text;
}

Checkpoints read_checkpoints(Values& values) {
  constexpr std::string_view kSteps = "train.save_every";
  constexpr std::string_view kSeconds = "train.save_every_s";
  const std::optional<std::int64_t> steps = values.take(kSteps).whole;
  // A run with checkpoints off still saves when it is told to stop, and rotates then.
  Checkpoints checkpoints{.enabled = steps != 0,
                          .every_steps = steps.value_or(0),
                          .keep_last = values.take("train.keep_last").integer(),
                          .keep_every = values.take("train.keep_every").integer()};
  const Node* seconds = values.stated(kSeconds);
  if (!checkpoints.enabled) {
    if (seconds != nullptr && seconds->number > 0) {
      values.warn(kSeconds, fmt::format("but {} turns checkpoints off. To save by time alone, remove that.",
                                        values.cite(kSteps)));
    }
  } else if (steps || seconds != nullptr) {
    checkpoints.every_s = values.take_or(kSeconds, Node::of_whole(0), "train.save_every is given").number;
  } else {
    values.derive(kSeconds, Node::of_text("auto"), "by what a save costs");
    checkpoints.every_s = kLongestSaveInterval;
  }
  return checkpoints;
}

Monitors read_monitors(Values& values, const Train& train) {
  return {.tensorboard = read_monitor_folder(values, "tensorboard", train),
          .csv = read_monitor_folder(values, "csv_monitor", train),
          .wall_clock_breakdown = values.take("wall_clock_breakdown").flag,
          .flops = read_flops(values),
          .collectives = read_collectives(values)};
}

Debug read_debug(Values& values, std::optional<std::int64_t> ranks) {
  Debug debug{
      .force_collectives = values.take("debug.force_collectives").flag,
      .overlap = values.take("debug.overlap").flag,
      .cuda_graphs = values.take("debug.cuda_graphs").flag,
      .variant = values.take("debug.variant").text,
      .mimic_gpu = values.take("debug.mimic_gpu").flag,
      .poison_buffers = values.take("debug.poison_buffers").flag,
      .collective_delay_ms = values.take("debug.collective_delay_ms").integer(),
      .fault_rank = values.take("debug.fault_rank").integer(),
      .error_step = values.take("debug.error_step").integer(),
      .drift_step = values.take("debug.drift_step").integer(),
      .wrong_gradient = values.take("debug.wrong_gradient").flag,
      .signal = read_signal(values),
      .signal_point = values.take("debug.signal_point").text,
      .signal_step = values.take("debug.signal_step").integer(),
      .log_samples = values.take("debug.log_samples").flag,
  };
  for (const Node& step : values.take("debug.overflow_steps").children)
    debug.overflow_steps.push_back(step.integer());
  if (ranks && debug.fault_rank >= *ranks) {
    values.refuse("debug.fault_rank", fmt::format("but the last rank is {}. Use that or less.", *ranks - 1));
  }
  return debug;
}

}  // namespace dstrain::config
