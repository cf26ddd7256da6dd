#include "job/implied_model.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/hub_cache.h"
#include "config/parser.h"
#include "job/catalog.h"
#include "job/model_request.h"
#include "job/saved_options.h"
#include "monitor/run_record.h"

namespace dstrain::job {
namespace {

constexpr const char* kOfWeights = "the weights'";

const config::Preset& default_preset() { return catalog().families().front().presets.front(); }

std::string given_text(const config::Values& values, std::string_view key) {
  return values.given(key) != nullptr ? values.given(key)->text : "";
}

/// Of a text, or of a list of them.
std::string first_text(const config::Node& node) {
  return node.children.empty() ? node.text : node.children.front().text;
}

std::string text_at(const config::Node& root, std::string_view key) {
  return root.find_path(key) != nullptr ? first_text(*root.find_path(key)) : "";
}

/// The task of that name, or the default for no name. Null if `preset` cannot do it.
const config::TaskSchema* find_task(const config::Preset& preset, const std::string& name) {
  const std::vector<const config::TaskSchema*> tasks = catalog().tasks_of(preset);
  const auto task = name.empty() ? tasks.begin() : std::ranges::find(tasks, name, &config::TaskSchema::name);
  return task != tasks.end() ? *task : nullptr;
}

models::HubConfig config_of_weights(const std::string& weights) {
  using checkpoint::Content;
  const fs::path folder =
      fs::is_directory(weights)
          ? fs::path(weights)
          : checkpoint::find_pretrained(weights, Content::kWeights)
                .value_or(checkpoint::find_pretrained(weights, Content::kTokenizer).value_or(weights));
  return models::HubConfig(folder / "config.json");
}

/// Whether the default model, with the sizes that the user has changed, is the model of these weights. It
/// then keeps its name, which is part of its runs' identity.
bool is_default_model(const models::HubConfig& hub, const config::Values& values) {
  const models::Family& family = models::families().front();
  if (!family.identify(hub, {})) return false;
  const config::Node recipe = config::recipe_of(default_preset(), *find_task(default_preset(), ""), "");
  return std::ranges::all_of(family.read_weights(hub), [&](const auto& entry) {
    const auto& [path, actual] = entry;
    const config::Node* stated = values.given(path) != nullptr ? values.given(path) : recipe.find_path(path);
    return stated == nullptr || actual.is(config::Node::Kind::kList) || to_line(*stated) == to_line(actual);
  });
}

/// The folders in which this config's run may be, the newest first.
std::vector<fs::path> possible_runs(const config::Values& values) {
  if (const std::string named = given_text(values, "train.output_dir"); !named.empty()) return {named};
  std::error_code error;
  std::vector<fs::path> runs(fs::directory_iterator("runs", error), {});
  std::ranges::sort(runs, std::greater(),
                    [&](const fs::path& run) { return fs::last_write_time(run, error); });
  return runs;
}

/// The resolved configs of the runs among those that started from `weights`.
std::vector<config::Node> earlier_runs(const std::string& weights, const config::Values& values) {
  std::vector<config::Node> configs;
  for (const fs::path& run : possible_runs(values)) {
    const fs::path file = run / monitor::kConfigFile;
    try {
      config::Report ignored;
      config::Node earlier =
          config::parse_config(read_text_file(file, config::kMaxFileBytes), file.string(), ignored);
      if (text_at(earlier, "model.pretrained") == weights) configs.push_back(std::move(earlier));
    } catch (const InputError&) {
      continue;
    }
  }
  return configs;
}

/// A run goes on from its own checkpoints once its starting weights are gone, so it says what they were.
std::optional<config::ImpliedModel> model_of_earlier_run(const std::string& weights,
                                                         const config::Values& values) {
  const std::string task = given_text(values, "model.task");
  for (const config::Node& earlier : earlier_runs(weights, values)) {
    if (task.empty() || text_at(earlier, "model.task") == task)
      return {{text_at(earlier, "model.name"), text_at(earlier, "model.task"), config::kAsItBegan}};
  }
  return std::nullopt;
}

/// Whether a run has trained these weights on this data for the default task. In version 0.1.0 no head chose
/// another, and the same command must find that run.
bool has_run_of_default_task(const std::string& weights, const config::Values& values) {
  const config::Node* data = values.given("data.train");
  return std::ranges::any_of(earlier_runs(weights, values), [&](const config::Node& earlier) {
    return text_at(earlier, "model.task") == find_task(default_preset(), "")->name &&
           (data == nullptr || text_at(earlier, "data.train") == first_text(*data));
  });
}

config::ImpliedModel model_of_weights(const std::string& weights, const models::HubConfig& hub,
                                      config::Values& values) {
  const std::vector<std::string> tensors =
      hub.architecture().empty() ? tensors_of_model(hub.file().parent_path()) : std::vector<std::string>();
  models::Identity identity;
  try {
    identity = identify(hub, tensors);
  } catch (const InputError& unknown) {
    values.refuse("model.pretrained", fmt::format("which cannot be trained: {}.", unknown.what()));
    throw;
  }
  // A head that pretraining leaves says nothing of what the user wants the weights for.
  const std::string task = identity.head == models::heads::kMaskedToken ? "" : saved_task(hub, identity.head);
  if (is_default_model(hub, values)) {
    const bool keeps_default = !task.empty() && has_run_of_default_task(weights, values);
    return {default_preset().name, keeps_default ? "" : task, kOfWeights};
  }
  const config::Preset* preset = preset_with_weights(weights);
  return {preset != nullptr ? preset->name : identity.name, task, kOfWeights};
}

/// Takes a model that can do the task, so that the error will be about the weights and not about that.
config::ImpliedModel model_of_unread_weights(const std::string& weights, const config::Values& values) {
  if (const config::Preset* preset = preset_with_weights(weights)) return {preset->name, "", kOfWeights};
  if (std::optional<config::ImpliedModel> earlier = model_of_earlier_run(weights, values)) return *earlier;
  const std::string task = given_text(values, "model.task");
  const config::Preset* guess = &default_preset();
  for (const models::Family& family : models::families()) {
    const config::Preset& first = family.schema.presets.front();
    if (find_task(*guess, task) == nullptr && family.takes_unseen_weights &&
        find_task(first, task) != nullptr)
      guess = &first;
  }
  return {guess->name, "", "a guess, until the weights' config.json can be read"};
}

}  // namespace

config::ImpliedModel implied_model(const std::string& weights, config::Values& values) {
  try {
    return model_of_weights(weights, config_of_weights(weights), values);
  } catch (const InputError&) {
    return model_of_unread_weights(weights, values);
  }
}

}  // namespace dstrain::job
