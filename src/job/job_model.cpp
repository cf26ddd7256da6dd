// How a Job builds its model, and matches it with the weights that it starts from.

#include <algorithm>
#include <set>

#include "base/log.h"
#include "base/units.h"
#include "job/catalog.h"
#include "job/job.h"
#include "lora/adapters.h"
#include "lora/module_names.h"
#include "tasks/classes.h"

namespace dstrain::job {

std::optional<std::string> open_choice_of_weights(const config::Settings& settings) {
  const config::Config& config = settings.config();
  const models::Family& family = family_of(config.model);
  const auto hub_name = family.optional_weights.find(config.model.name);
  if (hub_name == family.optional_weights.end() || config.model.pretrained || config.train.init_from ||
      settings.is_given("model.pretrained"))
    return std::nullopt;
  return fmt::format(
      "model.pretrained is not set, and {} with model.task {} may start from either kind of weights. Set it "
      "to "
      "\"{}\" to go on from the hub's, or to false for random ones",
      config.model.name, config.model.task, hub_name->second);
}

void Job::build_model() {
  inputs_.images = task_->image_input();
  model_ = family_of(config().model).build(config().model, inputs_);
  model_.hub_config.classes = inputs_.classes;
  try {
    if (config().model.lora.is_on()) lora::add_adapters(model_, config().model.lora, new_tensors_);
  } catch (const InputError& misfit) {
    if (!adapter_) throw;
    throw InputError(
        "{}\nThe job starts from {}, which may be an adapter for another base. Name its own with "
        "model.pretrained",
        misfit.what(), adapter_->config_file());
  }
  model_.freeze(config().model.freeze);
}

void Job::refuse_if_all_frozen() const {
  if (model_.parameter_count(/*only_frozen=*/true) < parameter_count()) return;
  throw InputError("model.freeze ({}) covers every parameter, which leaves nothing to train",
                   settings_.origin_of("model.freeze"));
}

void Job::announce_model() const {
  const std::int64_t frozen = model_.parameter_count(/*only_frozen=*/true);
  const std::optional<std::string> source =
      sources_.checkpoint() ? std::optional(sources_.checkpoint()->string()) : config().model.pretrained;
  log::info("model: {}, {} parameters{}, from {}", config().model.name, format_count(parameter_count()),
            frozen == 0 ? "" : fmt::format(", of which {} are frozen", format_count(frozen)),
            source.value_or("random weights"));
}

std::vector<std::string> Job::classes_of(const std::optional<models::HubConfig>& weights) const {
  const auto read = family_of(config().model).read_classes;
  return weights && read != nullptr ? read(*weights, config().model.head) : std::vector<std::string>();
}

// The count of classes may be the same, so the tensors' shapes cannot tell.
void Job::renew_head_for_other_classes(const std::optional<models::HubConfig>& weights,
                                       std::span<checkpoint::TensorEntry> wanted) const {
  const std::vector<std::string> saved = classes_of(weights);
  if (!weights || inputs_.classes.empty()) return;
  const config::Node* labels = settings_.value_of("data.labels");
  if (tasks::is_head_for(saved, inputs_.classes, labels != nullptr && !labels->children.empty())) return;
  for (checkpoint::TensorEntry& tensor : wanted) tensor.is_new = model_.class_tensors.contains(tensor.name);
  if (!saved.empty())
    log::info("the {} classes of {} are not this job's, so its last layer is new", saved.size(),
              weights->file().string());
}

void Job::match_weights(const fs::path& folder) {
  std::vector<checkpoint::TensorEntry> wanted = stored_tensors();
  // Under LoRA, `weights_config` may be the adapter's.
  if (fs::exists(folder / "config.json"))
    renew_head_for_other_classes(models::HubConfig(folder / "config.json"), wanted);
  weights_ = std::make_unique<checkpoint::PretrainedWeights>(folder, wanted, model_.base_prefix);
  if (!inputs_.pretrained) refuse_other_architecture(folder);

  const std::vector<std::string>& missing = weights_->missing();
  std::vector<std::string> unexpected = model_.unexpected_among(missing);
  for (const checkpoint::TensorEntry& tensor : wanted) {
    if (tensor.is_new) std::erase(unexpected, tensor.name);
  }
  if (!unexpected.empty()) {
    refuse_new_run(
        fmt::format("{} lacks {}, which would start from random values. Only a whole head and the gates of "
                    "new experts may be "
                    "missing. Fetch or save the weights again, or choose others",
                    folder.string(), checkpoint::summarize_names(unexpected)));
  }
  try {
    if (model_.token_logits) weights_->refuse_untied();
  } catch (const InputError& untied) {
    refuse_new_run(untied.what());
  }
  log::info("weights: {} of {} tensors from {}", wanted.size() - missing.size(), wanted.size(),
            folder.string());
  if (!weights_->inherited().empty())
    log::info("started from the dense layer's weights: {}",
              checkpoint::summarize_names(weights_->inherited()));
  if (!missing.empty())
    log::info("missing from the weights, so newly initialised: {}", checkpoint::summarize_names(missing));
  if (!weights_->unused().empty())
    log::info("unused in the weights: {}", checkpoint::summarize_names(weights_->unused()));
}

// Without a config.json, only the tensors' names can show that the architecture is not the config's.
void Job::refuse_other_architecture(const fs::path& folder) const {
  const auto without_digits = [](std::string name) {
    std::erase_if(name, [](char c) { return c >= '0' && c <= '9'; });
    return name;
  };
  std::set<std::string> kinds;
  for (const params::TensorSpec* tensor : model_.tensors()) kinds.insert(without_digits(tensor->name));
  std::vector<std::string> odd = model_.unexpected_among(weights_->missing());
  std::ranges::copy_if(weights_->unused(), std::back_inserter(odd), [&](const std::string& name) {
    return kinds.contains(without_digits(name)) ||
           kinds.contains(without_digits(model_.base_prefix + "." + name));
  });
  if (odd.empty()) return;
  throw InputError(
      "the weights in {} are not the config's model: only one of them has {}. Check {}, or put the weights' "
      "config.json beside them",
      folder.string(), checkpoint::summarize_names(odd), family_of(config().model).layout_keys);
}

std::vector<checkpoint::TensorEntry> Job::stored_tensors() const {
  std::vector<checkpoint::TensorEntry> stored;
  for (const params::TensorSpec* tensor : model_.tensors()) {
    if (lora::is_adapter_matrix(tensor->name)) continue;
    const auto tied = model_.tied_names.find(tensor->name);
    stored.push_back(
        {tensor->name, tensor->shape, tensor->ancestor, tied != model_.tied_names.end() ? tied->second : ""});
  }
  return stored;
}

std::vector<checkpoint::TensorEntry> Job::saved_tensors() const {
  std::vector<checkpoint::TensorEntry> saved;
  for (const params::TensorSpec* tensor : model_.saved_tensors())
    saved.push_back({.name = tensor->name,
                     .shape = tensor->shape,
                     .tied_name = lora::tied_name_of(model_, tensor->name)});
  return saved;
}

}  // namespace dstrain::job
