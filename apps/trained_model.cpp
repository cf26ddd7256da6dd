#include "trained_model.h"

#include "base/log.h"
#include "config/layers.h"
#include "engine/intact.h"
#include "engine/run_search.h"
#include "models/registry.h"
#include "monitor/run_folder.h"

namespace dstrain::app {
namespace {

using monitor::RunFolder;

/// A finished run's model is its last checkpoint's weights, in a third of the bytes.
std::optional<fs::path> weights_of_run(const comm::World& world, const fs::path& run) {
  fs::path model = RunFolder::model_in(run);
  bool is_finished = false;
  world.on_leader([&] {
    is_finished = fs::is_directory(model) && monitor::read_finished_run(RunFolder::summary_in(run));
  });
  if (!world.broadcast(is_finished ? "finished" : "").empty()) return model;
  if (const engine::Search search = engine::find_newest_intact(world, run); search.intact)
    return search.intact->folder();
  std::error_code absent;
  return fs::is_directory(model, absent) ? std::optional(model) : std::nullopt;
}

/// The folder that is to stand in for model.pretrained, if any.
std::optional<fs::path> trained_model(const comm::World& world, const Arguments& arguments) {
  if (arguments.checkpoint) {
    const fs::path named = *arguments.checkpoint;
    world.together([&] {
      if (!fs::is_directory(named))
        throw InputError("--checkpoint is {}, which is not a folder", named.string());
    });
    return weights_of_run(world, named).value_or(named);
  }
  std::optional<config::Settings> settings;
  world.together([&] { settings.emplace(arguments.request, models::catalog()); });
  const config::Config& config = settings->config();
  const fs::path run =
      engine::locate_run(world, *settings, cache_request(arguments.request, data::CacheUse::kInspect));
  if (std::optional<fs::path> weights = weights_of_run(world, run)) return weights;
  if (config.model.pretrained) {
    log::warn("{} holds no model, so model.pretrained is used, {}. Name another with --checkpoint",
              run.string(), *config.model.pretrained);
    return std::nullopt;
  }
  throw InputError(
      "there is nothing to evaluate or to predict with: {} holds no model, and model.pretrained names none. "
      "Train first, or name a trained model with --checkpoint",
      run.string());
}

void name_model_unless_given(config::Request& request, const models::HubConfig& hub) {
  config::Report ignored;  // Loading the settings reports the same again.
  const config::Node given = config::load_layers(request.files, request.overrides, ignored);
  if (given.find_path("model.name") != nullptr) return;
  const models::Identity identity = models::identify(hub);
  request.overrides.push_back("model.name=" + identity.name);
  if (given.find_path("model.task") == nullptr) request.overrides.push_back("model.task=" + identity.task);
}

}  // namespace

config::Request with_trained_model(const Arguments& arguments, const comm::World& world) {
  config::Request request = arguments.request;
  const std::optional<fs::path> model = trained_model(world, arguments);
  if (!model) return request;
  world.together([&] {
    const bool is_checkpoint = checkpoint::is_checkpoint(*model);
    if (is_checkpoint) checkpoint::Reader(*model).verify_small_files();
    const fs::path saved_config =
        RunFolder::config_in(is_checkpoint ? *model : *model / "..").lexically_normal();
    if (arguments.checkpoint && request.files.empty() && fs::exists(saved_config))
      request.files = {saved_config};
    config::Node path = config::Node::of_text(model->string());
    config::escape_variables(path);
    request.overrides.push_back("model.pretrained=" + config::to_line(path));
    if (fs::exists(*model / "config.json"))
      name_model_unless_given(request, models::HubConfig(*model / "config.json"));
  });
  return request;
}

}  // namespace dstrain::app
