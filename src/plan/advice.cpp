#include "plan/advice.h"

#include <array>

#include "base/text.h"
#include "base/units.h"

namespace dstrain::plan {
namespace {

using config::Config;
using zero::Tier;
using Type = config::Optimizer::Type;

bool uses_disk(const config::Zero& zero) {
  return zero.optimizer.device == Tier::kNvme || zero.parameters.device == Tier::kNvme;
}

std::string exactly(std::int64_t bytes) { return fmt::format("{} ({} bytes)", format_bytes(bytes), bytes); }

void add_zero_overrides(const config::Zero& from, const config::Zero& to,
                        std::vector<std::string>& overrides) {
  const auto set = [&](std::string_view key, const auto& value) {
    overrides.push_back(fmt::format("zero_optimization.{}={}", key, value));
  };
  if (to.stage != from.stage) set("stage", to.stage);
  if (to.group_size != from.group_size) set("mics_shard_size", to.group_size);
  if (to.optimizer.device != from.optimizer.device)
    set("offload_optimizer.device", name_of(to.optimizer.device));
  if (to.parameters.device != from.parameters.device)
    set("offload_param.device", name_of(to.parameters.device));
  // One path serves both kinds of file.
  if (uses_disk(to) && !uses_disk(from)) set("offload_optimizer.nvme_path", "FOLDER");
}

// Another type replaces the whole section, so the parameters must be said again.
void add_optimizer_overrides(const Config& layout, std::vector<std::string>& overrides) {
  const config::Optimizer& to = layout.optimizer;
  const config::Optimizer usual;
  overrides.push_back(fmt::format("optimizer.type={}", plan::name_of(to.type)));
  const auto set = [&](std::string_view key, const auto& value, bool is_usual = false) {
    if (!is_usual) overrides.push_back(fmt::format("optimizer.params.{}={}", key, value));
  };
  if (layout.compression)
    set(to.type == Type::kZeroOneAdam ? "var_freeze_step" : "freeze_step", layout.compression->freeze_step);
  set("lr", to.lr);
  set("weight_decay", to.weight_decay, to.weight_decay == 0);
  set("betas", fmt::format("[{},{}]", to.beta1, to.beta2),
      to.beta1 == usual.beta1 && to.beta2 == usual.beta2);
  set("eps", to.eps, to.eps == usual.eps);
  set("bias_correction", to.bias_correction, to.bias_correction != layout.compression.has_value());
  if (to.type != Type::kOneBitLamb && to.type != Type::kLamb) return;
  set("max_coeff", to.max_coeff, to.max_coeff == usual.max_coeff);
  set("min_coeff", to.min_coeff, to.min_coeff == usual.min_coeff);
}

}  // namespace

std::string_view name_of(Type type) {
  if (type == Type::kAdam || type == Type::kLamb) return type == Type::kAdam ? "Adam" : "Lamb";
  if (type == Type::kOneBitLamb) return "OneBitLamb";
  return type == Type::kZeroOneAdam ? "ZeroOneAdam" : "OneBitAdam";
}

std::string_view name_of(Tier tier) {
  constexpr std::array<std::string_view, 3> kNames = {"none", "cpu", "nvme"};
  return kNames.at(static_cast<std::size_t>(tier));
}

std::string name_of(const Config& layout) {
  const config::Zero& zero = layout.zero;
  std::string name = fmt::format("stage {}", zero.stage);
  if (zero.group_size > 0) name += fmt::format(" in groups of {}", zero.group_size);
  if (zero.optimizer.device != Tier::kNone) {
    name += fmt::format(", {} on {}", zero.parameters.device == zero.optimizer.device ? "all" : "optimizer",
                        name_of(zero.optimizer.device));
  }
  if (zero.parameters.device != Tier::kNone && zero.parameters.device != zero.optimizer.device)
    name += fmt::format(", weights on {}", name_of(zero.parameters.device));
  return layout.recomputes ? name + ", recomputed" : name;
}

std::string full_name_of(const Config& layout) {
  std::string name = name_of(layout);
  if (layout.compression) name = fmt::format("{} at {}", plan::name_of(layout.optimizer.type), name);
  if (!layout.diloco) return name;
  return fmt::format("DiLoCo with {} workers {} {}", layout.diloco->workers,
                     layout.compression ? "and" : "at", name);
}

std::vector<std::string> overrides_between(const Config& config, const Config& layout) {
  std::vector<std::string> overrides;
  add_zero_overrides(config.zero, layout.zero, overrides);
  // ZeRO in full precision must be asked for.
  if (config.zero.stage == 0 && layout.zero.stage > 0 && config.precision.parameters == DType::kFloat32)
    overrides.emplace_back("data_types.param_dtype=fp32");
  if (layout.optimizer.type != config.optimizer.type) add_optimizer_overrides(layout, overrides);
  if (layout.diloco != config.diloco)
    overrides.push_back(fmt::format("train.diloco.workers={}", layout.diloco ? layout.diloco->workers : 0));
  if (layout.recomputes != config.recomputes)
    overrides.push_back(fmt::format("activation_checkpointing.enabled={}", layout.recomputes));
  if (layout.batch != config.batch) {
    overrides.push_back(fmt::format("train_micro_batch_size_per_gpu={}", layout.batch.micro));
    overrides.push_back(fmt::format("gradient_accumulation_steps={}", layout.batch.accumulation));
  }
  if (layout.train.eval_batch_size != config.train.eval_batch_size)
    overrides.push_back(fmt::format("train.eval_batch_size={}", layout.train.eval_batch_size));
  return overrides;
}

std::vector<std::string> overrides_for(const config::Settings& settings, const Config& layout) {
  std::vector<std::string> overrides = overrides_between(settings.config(), layout);
  if (settings.config().zero.stage > 0 || layout.zero.stage == 0) return overrides;
  const auto switch_off = [&](std::string_view key, std::string_view off) {
    if (settings.is_unread(key)) overrides.push_back(fmt::format("{}={}", key, off));
  };
  if (layout.zero.group_size == 0) switch_off("zero_optimization.mics_shard_size", "0");
  if (layout.zero.optimizer.device == Tier::kNone) {
    switch_off("zero_optimization.offload_optimizer.device", "none");
    switch_off("zero_optimization.cpu_offload", "false");
  }
  return overrides;
}

std::string flags_of(const std::vector<std::string>& overrides) {
  std::string flags;
  for (const std::string& setting : overrides)
    flags += (flags.empty() ? "--set " : " --set ") + shell_quote(setting);
  return flags;
}

std::string describe_need(const Pool& pool, const Estimate& estimate) {
  const bool is_memory = pool.kind == Pool::Kind::kGpu || pool.kind == Pool::Kind::kHost;
  return fmt::format("{} {} {}, and {} has {} free",
                     pool.ranks == 1 ? "a rank needs" : fmt::format("{} ranks need", pool.ranks),
                     exactly(pool.needed(estimate)), is_memory ? "of memory" : "for files", pool.name,
                     exactly(pool.free));
}

std::string describe_output(const Estimate& estimate) {
  return fmt::format(
      "train.output_dir needs up to {}, for the model{}{}", format_bytes(estimate.output),
      estimate.best == 0 ? "" : ", the best one",
      estimate.checkpoint == 0 ? "" : " and checkpoints of " + format_bytes(estimate.checkpoint) + " each");
}

std::string list_remedies(const Planner& planner, const Config& config, const Pool& pool) {
  std::string lines;
  for (const Config& remedy : planner.remedies(config)) {
    lines += fmt::format("\n  {:>10} with ", format_bytes(pool.needed(planner.estimate(remedy))));
    if (ranks_of(remedy) != ranks_of(config)) {
      lines += fmt::format("{} ranks, {} to a {}, and ", ranks_of(remedy), pool.ranks,
                           pool.kind == Pool::Kind::kGpu ? "GPU" : "host");
    }
    lines += flags_of(overrides_between(config, remedy));
  }
  return lines;
}

std::string answer(const Config& config, const std::optional<Config>& pick) {
  if (!pick && config.compression && config.zero.group_size == 0) {
    return "A compressed optimizer does not fit at stage 0: shard it inside each host, with a higher stage "
           "and "
           "zero_optimization.mics_shard_size, or use more memory, or an uncompressed optimizer with ZeRO.";
  }
  if (!pick)
    return "No stage, offload or micro-batch is enough here: use more ranks, more memory or a smaller model.";
  const std::string choice = fmt::format("{} with micro-batches of {}", name_of(*pick), pick->batch.micro);
  const std::string flags = flags_of(overrides_between(config, *pick));
  const std::string how = flags.empty() ? ", as the config has it." : ":\n  " + flags;
  if (pick->zero.stage > 0) return fmt::format("You need ZeRO. Pick {}{}", choice, how);
  return fmt::format("You do not need ZeRO. The job fits at {}{}", choice, how);
}

}  // namespace dstrain::plan
