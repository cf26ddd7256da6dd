#include "job/trained_model.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/hub_cache.h"
#include "checkpoint/reader.h"
#include "job/catalog.h"
#include "job/model_request.h"
#include "job/run_search.h"
#include "job/saved_options.h"
#include "job/valid_checkpoint.h"
#include "monitor/run_folder.h"

namespace dstrain::job {
namespace {

using monitor::RunFolder;

/// A finished run's model is its last checkpoint's weights, in a third of the bytes.
std::optional<fs::path> weights_of_run(const comm::World& world, const fs::path& run) {
  fs::path model = RunFolder::model_in(run);
  bool is_finished = false;
  world.on_leader([&] {
    is_finished = fs::is_directory(model) && monitor::read_finished_run(RunFolder::summary_in(run));
  });
  if (world.broadcast(is_finished)) return model;
  if (const CheckpointSearch search = find_newest_valid(world, run); search.valid)
    return search.valid->folder();
  std::error_code absent;
  return fs::is_directory(model, absent) ? std::optional(model) : std::nullopt;
}

fs::path folder_named(const std::string& name) {
  if (fs::is_directory(name)) return name;
  if (const auto adapter = checkpoint::find_pretrained(name, checkpoint::Content::kAdapter)) return *adapter;
  try {
    return checkpoint::locate_pretrained(name);
  } catch (const InputError& error) {
    throw InputError("--model or --checkpoint is {}, which is not a folder: {}", name, error.what());
  }
}

/// The weights of the config's run. None if it has not begun and model.pretrained is to be used.
std::optional<fs::path> model_of_config(const comm::World& world, const config::Request& request,
                                        const data::CacheRequest& cache) {
  std::optional<config::Settings> settings;
  world.together([&] { settings.emplace(request, catalog()); });
  const config::Config& config = settings->config();
  const fs::path run = locate_run(world, *settings, cache);
  if (std::optional<fs::path> weights = weights_of_run(world, run)) return weights;
  world.on_leader([&] {
    if (!config.model.pretrained || !fs::exists(RunFolder::config_in(run))) return;
    throw InputError(
        "the run in {} has begun, but has saved no weights. Train it, or name another model with "
        "--checkpoint, "
        "such as the one that it starts from: --checkpoint {}",
        run.string(), shell_quote(*config.model.pretrained));
  });
  if (config.model.pretrained) {
    log::warn("{} holds no model, so model.pretrained is used, {}. Name another with --checkpoint",
              run.string(),
              config.model.lora.is_on() && config.train.init_from ? config.train.init_from->string()
                                                                  : *config.model.pretrained);
    return std::nullopt;
  }
  throw InputError(
      "there is nothing to evaluate or to predict with: {} holds no model, and model.pretrained names none. "
      "Train first, or name a trained model with --checkpoint",
      run.string());
}

/// The type that the command line's keys ask for, if that differs from the `saved` run's or restates it.
std::optional<std::string> precision_asked(const config::Node& given, const config::Node& saved) {
  const auto is = [](const config::Node& layers, const std::string& type, bool is_enabled) {
    const config::Node* value = layers.find_path(type + ".enabled");
    return value != nullptr && value->is(config::Node::Kind::kFlag) && value->flag == is_enabled;
  };
  std::optional<std::string> asked;
  for (const char* type : {"fp16", "bf16"}) {
    if (is(given, type, true)) return type;
    if (is(given, type, false) && is(saved, type, true)) asked = "fp32";
  }
  constexpr std::string_view kStated = "data_types.param_dtype";
  if (const config::Node* stated = given.find_path(kStated); stated != nullptr && !stated->is_auto()) {
    if (const auto type = config::coerce(catalog().keys().at(kStated).rule, *stated)) return type->text;
  }
  return asked;
}

/// A run's resolved config states its precision under several keys. Where the command line changes one, the
/// others follow.
void follow_given_precision(config::Request& request) {
  const config::Node saved = layers_of({.files = request.files});
  if (saved.find_path("train.resolved_for_ranks") == nullptr) return;
  const std::optional<std::string> type = precision_asked(layers_of({.overrides = request.overrides}), saved);
  if (!type) return;
  request.overrides.insert(
      request.overrides.begin(),
      {fmt::format("fp16.enabled={}", type == "fp16"), fmt::format("bf16.enabled={}", type == "bf16"),
       "data_types=null", "data_types.param_dtype=" + *type, "model.dtype=null", "data.dtype=null",
       "communication_data_type=null", "amp=null", "torch_autocast=null"});
}

/// The run's own config takes the place of none.
void use_config_beside(config::Request& request, const fs::path& model) {
  const fs::path run = checkpoint::is_checkpoint(model) ? model : model / "..";
  const fs::path saved_config = RunFolder::config_in(run).lexically_normal();
  if (!request.files.empty() || !fs::exists(saved_config)) return;
  request.files = {saved_config};
  follow_given_precision(request);
}

/// Only the base's place is the user's to give, and the tokenizer if the adapter is not dstrain's.
void use_adapter(config::Request& request, const fs::path& folder, const config::Node& given) {
  const lora::AdapterFolder adapter(folder);
  config::Node kept = config::Node::object();
  for (const std::string_view key : {"model.pretrained", "data.tokenizer"}) {
    const config::Node* value = given.find_path(key);
    if (value != nullptr && (key == "model.pretrained" || !adapter.merged_config)) kept.add_path(key, *value);
  }
  if (kept.find_path("data.tokenizer") == nullptr) request.overrides.emplace_back("data.tokenizer=null");
  start_from_adapter(request, adapter, folder, kept);
  if (adapter.merged_config) use_saved_options(*adapter.merged_config, given, request);
}

/// Where model.pretrained is the model. If that is missing, opening the job says so.
void use_pretrained(config::Request& request) {
  const config::Config config = config::Settings(request, catalog()).config();
  if (config.model.lora.is_on() && config.train.init_from && checkpoint::is_adapter(*config.train.init_from))
    return use_adapter(request, *config.train.init_from, layers_of(request));
  request.overrides.emplace_back("model.lora=null");
  const std::string name = config.model.pretrained.value();
  fs::path model;
  try {
    model = checkpoint::locate_pretrained(name);
  } catch (const InputError&) {
    return;
  }
  if (fs::exists(model / "config.json"))
    use_saved_options(models::HubConfig(model / "config.json"), layers_of(request), request);
}

void use_model(config::Request& request, const fs::path& model, bool may_use_saved_config) {
  const config::Node given = layers_of(request);
  if (checkpoint::is_checkpoint(model)) checkpoint::Reader(model).verify_small_files();
  if (may_use_saved_config) use_config_beside(request, model);
  // Evaluation data that is named now takes the place of the share that the run held out.
  if (given.find_path("data.eval") != nullptr && given.find_path("data.eval_fraction") == nullptr)
    request.overrides.emplace_back("data.eval_fraction=null");
  // The model has the template that its run's config names.
  if (given.find_path("data.chat_template") == nullptr)
    request.overrides.emplace_back("data.chat_template=null");
  request.overrides.emplace_back("model.lora=null");
  if (checkpoint::is_adapter(model)) return use_adapter(request, model, given);
  request.overrides.push_back(override_of("model.pretrained", model));
  if (!fs::exists(model / "config.json")) return;

  const models::HubConfig hub(model / "config.json");
  name_model_unless_given(request, hub, tensors_of_model(model));
  use_saved_options(hub, given, request);
  // data.tokenizer says where a run's tokenizer came from. What lies there may have changed since.
  const bool names_tokenizer = given.find_path("data.tokenizer") != nullptr;
  const bool has_its_runs =
      !saved_options(hub).empty() && checkpoint::has_content(model, checkpoint::Content::kTokenizer);
  if (names_tokenizer && has_its_runs)
    log::info("data.tokenizer is not read: {} has the tokenizer that it was trained with", model.string());
  if (!names_tokenizer || has_its_runs) request.overrides.emplace_back("data.tokenizer=null");
}

/// A config must name training data, and some recipes name none. Using a model reads none.
void name_unread_training_data(config::Request& request) {
  const config::Node given = layers_of(request);
  const config::Node* name = given.find_path("model.name");
  if (name == nullptr || given.find_path("data.train") != nullptr) return;
  const config::Node* named_task = given.find_path("model.task");
  for (const config::Preset* preset : catalog().presets()) {
    if (preset->name != name->text) continue;
    const std::vector<const config::TaskSchema*> tasks = catalog().tasks_of(*preset);
    const auto task = named_task != nullptr
                          ? std::ranges::find(tasks, named_task->text, &config::TaskSchema::name)
                          : tasks.begin();
    const config::Node recipe =
        task != tasks.end() ? config::recipe_of(*preset, **task, "") : config::Node::object();
    const config::Node* data = recipe.find_path("data.train");
    if (data == nullptr || data->is(config::Node::Kind::kNull))
      request.overrides.emplace_back("data.train=unread");
  }
}

/// Using a model needs no workers, and any number of ranks will do for it.
void fit_layout_to(const comm::World& world, config::Request& request) {
  constexpr std::string_view kGroupSize = "zero_optimization.mics_shard_size";
  const config::Node given = layers_of(request);
  if (given.find_path("train.diloco") != nullptr) request.overrides.emplace_back("train.diloco=null");
  const config::Node* size = given.find_path(kGroupSize);
  if (size == nullptr || size->number < 1 || size->number > std::numeric_limits<int>::max()) return;
  request.overrides.push_back(fmt::format("{}={}", kGroupSize, std::gcd(size->integer(), world.size())));
}

}  // namespace

config::Request with_trained_model(const comm::World& world, config::Request request,
                                   const std::optional<std::string>& named, const data::CacheRequest& cache) {
  request.overrides.insert(request.overrides.end(), {"train.best_metric=null", "train.patience=null"});
  world.together([&] { follow_given_precision(request); });
  std::optional<fs::path> model;
  if (named) {
    world.together([&] { model = folder_named(*named); });
    model = weights_of_run(world, *model).value_or(*model);
  } else {
    model = model_of_config(world, request, cache);
  }
  world.together([&] { model ? use_model(request, *model, named.has_value()) : use_pretrained(request); });
  name_unread_training_data(request);
  fit_layout_to(world, request);
  return request;
}

}  // namespace dstrain::job
