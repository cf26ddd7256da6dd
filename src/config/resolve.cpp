#include "config/resolve.h"

#include <algorithm>

#include "config/fingerprint.h"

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
  Values values(inputs.user, report);
  Config config;
  config.model = read_model(values, inputs.catalog, inputs.weights, inputs.earlier);
  config.data = read_data(values, config.model, inputs.weights_have_tokenizer);
  config.batch = read_batch(values, inputs.ranks, inputs.fitted_micro_batch, inputs.earlier);
  config.model.moe = read_moe(values, config.model,
                              {.weights = inputs.weights,
                               .is_launched = inputs.training_samples.has_value(),
                               .ranks = inputs.ranks ? inputs.ranks : implied_ranks(values, config.batch)});
  config.train = read_train(values, config.batch, inputs.training_samples);
  config.zero = read_zero(values);
  config.recomputes = read_recomputes(values);
  config.precision = read_precision(values, config.zero, inputs.earlier);
  config.optimizer = read_optimizer(values);
  config.compression = read_compression(values, config.optimizer, config.zero, config.train.steps);
  config.schedule = read_schedule(values, config.optimizer, config.train.steps, inputs.earlier);
  config.checkpoints = read_checkpoints(values);
  config.gradient_clipping = values.take("gradient_clipping").number;
  config.steps_per_print = values.take("steps_per_print").integer();
  config.debug = read_debug(values, inputs.ranks);

  const Fingerprints fingerprints =
      inputs.fingerprints ? *inputs.fingerprints : fingerprints_of(values.decisions());
  const std::string folder = inputs.folder.value_or(default_folder(config.model, fingerprints.folder));
  config.train.output_dir = values.take_or("train.output_dir", Node::of_text(folder), "default").text;
  config.monitors = read_monitors(values, config.train);
  warn_of_tildes(values);
  return {.config = config,
          .decisions = values.decisions(),
          .notes = values.notes(),
          .fingerprints = fingerprints};
}

}  // namespace dstrain::config
