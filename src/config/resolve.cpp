#include <algorithm>

#include "config/sections.h"

namespace dstrain::config {
namespace {

/// Only a shell expands ~, so here it would name a folder called "~".
void warn_of_tildes(Values& values) {
  const auto has_tilde = [](const Node& node) { return node.text.starts_with("~/"); };
  for (const auto& [path, decision] : values.decisions()) {
    if (decision.source != Decision::Source::kUser) continue;
    if (has_tilde(decision.value) || std::ranges::any_of(decision.value.children, has_tilde)) {
      values.warn(path, "where ~ is a folder of that name. For your home, write ${HOME}.");
    }
  }
}

}  // namespace

Resolution resolve(const Inputs& inputs, Report& report) {
  const LaunchFacts& facts = inputs.facts;
  Values values(inputs.catalog->keys(), inputs.user, report);
  Config config;
  const Choice choice = choose_model(values, *inputs.catalog, config.model);
  config.batch = read_batch(values, inputs.ranks, facts.micro_batch, inputs.earlier);
  const std::optional<std::int64_t> ranks = inputs.ranks ? inputs.ranks : implied_ranks(values, config.batch);
  if (choice.family != nullptr) {
    read_model_options(values, *inputs.catalog,
                       {.family = choice.family,
                        .weights = facts.weights ? &*facts.weights : nullptr,
                        .earlier_config = inputs.earlier ? &inputs.earlier->config : nullptr,
                        .is_launched = facts.training_samples.has_value(),
                        .ranks = ranks},
                       config.model);
  }
  config.data = read_data(values, config.model, choice.task, !facts.weights_lack_tokenizer);
  config.train = read_train(values, config.batch, facts.training_samples);
  read_model_choice(values, choice.task, config);
  config.zero = read_zero(values);
  config.diloco = read_diloco(values, config, ranks, inputs.hosts);
  config.zero.group_size = read_group_size(values, config, ranks);
  config.recomputes = read_recomputes(values);
  config.precision = read_precision(values, config.zero, inputs.earlier);
  config.optimizer = read_optimizer(values);
  config.compression = read_compression(values, config.optimizer, config.zero, config.train.steps);
  config.schedule = read_schedule(values, config.optimizer, config.train.steps, inputs.earlier);
  config.checkpoints = read_checkpoints(values);
  config.gradient_clipping = values.take("gradient_clipping").number;
  config.steps_per_print = values.take("steps_per_print").integer();
  config.debug = read_debug(values, inputs.ranks);

  const Fingerprints fingerprints = inputs.fingerprints ? *inputs.fingerprints : fingerprints_of(values);
  const std::string folder = facts.folder.value_or(default_folder(config.model, fingerprints.folder));
  config.train.output_dir = values.take_or("train.output_dir", Node::of_text(folder), "default").text;
  config.monitors = read_monitors(values, config.train);
  warn_of_tildes(values);
  return {.config = config,
          .decisions = values.decisions(),
          .notes = values.notes(),
          .fingerprints = fingerprints};
}

}  // namespace dstrain::config
