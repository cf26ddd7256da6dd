#include "job/sources.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/checkpoint_dir.h"
#include "data/splits/splits.h"
#include "job/catalog.h"
#include "job/valid_checkpoint.h"

namespace dstrain::job {

using checkpoint::Content;

namespace {

/// The folder that train.init_from means: a checkpoint, which is verified, or under LoRA an adapter.
fs::path open_start(const comm::World& world, const config::Config& config) {
  fs::path folder = config.train.init_from.value_or("");
  if (!world.broadcast(checkpoint::is_adapter(folder) && !checkpoint::is_checkpoint(folder)))
    folder = open_named_checkpoint(world, folder, "train.init_from").folder();
  if (config.model.lora.is_on() || !world.broadcast(checkpoint::is_adapter(folder))) return folder;
  throw comm::AgreedError(
      ExitStatus::kBadInput,
      fmt::format(
          "{0} is an adapter, and model.lora.r is 0. To train all of the model, merge it with `dstrain "
          "export {0} DIR`, and set model.pretrained to DIR",
          shell_quote(folder.string())));
}

}  // namespace

fs::path find_own_checkpoint(const config::Train& train) {
  if (train.overwrite) return {};
  const checkpoint::CheckpointDir checkpoints(train.output_dir);
  for (const std::int64_t step : checkpoints.steps()) {
    try {
      checkpoint::Reader(checkpoints.path_of(step)).verify_small_files();
      return checkpoints.path_of(step);
    } catch (const InputError&) {
      continue;  // Resuming reports it.
    }
  }
  return {};
}

Sources::Sources(const comm::World& world, const config::Config& config) : split_(data::Split::kTrain) {
  std::string own;
  world.on_leader([&] { own = find_own_checkpoint(config.train); });
  own = world.broadcast(own);
  std::error_code unseen;  // A host that does not see the run's folder still needs what the run began from.
  if (world.all(fs::exists(own, unseen))) own_checkpoint_ = own;
  const std::optional<fs::path>& init_from = config.train.init_from;
  const std::optional<std::string>& pretrained = config.model.pretrained;
  if (config.model.lora.is_on()) {
    if (!init_from) return;
    const bool has_own = !own_checkpoint_.empty() && checkpoint::is_adapter(own_checkpoint_);
    adapter_ = has_own ? own_checkpoint_ : open_start(world, config);
  } else if (own_checkpoint_.empty()) {
    if (init_from) checkpoint_ = open_start(world, config);
  } else if (init_from || (pretrained && !checkpoint::find_pretrained(*pretrained, Content::kWeights))) {
    checkpoint_ = own_checkpoint_;
  }
}

std::optional<fs::path> Sources::weights(const config::Config& config) const {
  if (checkpoint_ || !config.model.pretrained) return checkpoint_;
  const std::optional<fs::path> needy = own_checkpoint_.empty() ? adapter(config) : own_checkpoint_;
  if (!needy || !checkpoint::is_adapter(*needy))
    return locate(*config.model.pretrained, Content::kWeights, config);
  try {
    return checkpoint::locate_pretrained(*config.model.pretrained);
  } catch (const InputError& missing) {
    throw InputError(
        "{} holds only an adapter, and its base is missing: {}\nIf the base has moved, name it with "
        "model.pretrained, or for export with --base",
        needy->string(), missing.what());
  }
}

std::optional<fs::path> Sources::adapter(const config::Config& config) const {
  if (adapter_ || !config.model.lora.is_on()) return adapter_;
  return config.train.init_from;
}

std::optional<fs::path> Sources::weights_config(const config::Config& config) const {
  const std::optional<std::string>& pretrained = config.model.pretrained;
  // Weights with no tokenizer say how their inputs are to be prepared.
  const bool shape_inputs = !task_of(config.model).schema.reads_text && config.model.needs_weights_config;
  if (const std::optional<fs::path>& start = config.train.init_from; shape_inputs && start)
    return checkpoint::newest_checkpoint_in(*start).value_or(*start);
  if (pretrained && fs::is_directory(*pretrained)) return *pretrained;
  if (pretrained && shape_inputs) return locate(*pretrained, Content::kWeights, config);
  if (!pretrained || pretrained != config.data.tokenizer) return std::nullopt;
  return locate(*pretrained, Content::kTokenizer, config);
}

std::optional<fs::path> Sources::tokenizer(const config::Config& config) const {
  const std::optional<std::string>& named = config.data.tokenizer;
  if (!named) return std::nullopt;
  if (const std::optional<fs::path>& start = config.train.init_from; start && start->string() == *named)
    return adapter_.value_or(checkpoint_.value_or(checkpoint::newest_checkpoint_in(*start).value_or(*start)));
  if (own_checkpoint_.empty() || checkpoint::find_pretrained(*named, Content::kTokenizer))
    return locate(*named, Content::kTokenizer, config);
  log::info("{} has no tokenizer now, so the run's own is read from {}", *named, own_checkpoint_.string());
  return own_checkpoint_;
}

// A first run lacks the data too, and should hear about both at once. Data that is there is not judged yet,
// since the weights may decide the task.
fs::path Sources::locate(const std::string& source, Content content, const config::Config& config) const {
  try {
    return checkpoint::locate_pretrained(source, content);
  } catch (const InputError& missing) {
    const auto exists = [](const std::string& path) {
      std::error_code absent;
      return fs::exists(path, absent);
    };
    if (std::ranges::all_of(config.data.train, exists) && std::ranges::all_of(config.data.eval, exists))
      throw;
    try {
      const log::Quiet quiet;
      if (const data::DataFormat* format = task_of(config.model).format) list_files(split_, *format, config);
    } catch (const InputError& missing_data) {
      throw InputError("{}\n{}", missing.what(), missing_data.what());
    }
    throw;
  }
}

}  // namespace dstrain::job
