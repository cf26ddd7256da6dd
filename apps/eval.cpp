#include <numeric>

#include "base/log.h"
#include "comm/device/guard.h"
#include "commands.h"
#include "data/splits/hold_out.h"
#include "job/catalog.h"
#include "job/loaded_job.h"
#include "job/trained_model.h"
#include "monitor/records.h"

namespace dstrain::app {
namespace {

config::Settings load_with_evaluation_data(const comm::World& world, const config::Request& request) {
  config::Settings settings = load_settings(world, request);
  if (!data::has_evaluation(settings.config().data))
    throw InputError("there is no evaluation data; name it in data.eval, or train with data.eval_fraction");
  return settings;
}

void score_file(const comm::World& world, const config::Request& request, const fs::path& predictions) {
  const config::Settings settings = load_with_evaluation_data(world, request);
  const auto score = job::task_of(settings.config().model).score_file;
  if (score == nullptr)
    throw InputError("model.task {} has no file of predictions. Leave out --predictions",
                     settings.config().model.task);
  world.on_leader([&] { print(world, monitor::to_json(score(predictions, settings.config())) + "\n"); });
}

void score_model(const comm::World& world, config::Request request,
                 const std::optional<std::string>& checkpoint) {
  request =
      job::with_trained_model(world, request, checkpoint, cache_request(request, data::CacheUse::kInspect));
  world.together([&] {
    // A score does not depend on where the experts are, so any number of ranks will do.
    const std::int64_t ep_size = config::Settings(request, job::catalog()).config().model.moe.ep_size;
    if (world.size() % ep_size != 0)
      request.overrides.push_back(fmt::format("model.moe.ep_size={}", std::gcd(ep_size, world.size())));
  });
  job::Job job = job::Job::for_evaluation(world, load_with_evaluation_data(world, request),
                                          cache_request(request, data::CacheUse::kRun));
  comm::with_device(world, job.config(), [&](comm::Device& device) {
    job::LoadedJob loaded(world, job, device);
    comm::guard(world, device, [&] {
      const std::optional<tasks::Evaluation> evaluation = loaded.evaluate(std::nullopt);
      if (evaluation) print(world, monitor::to_json(*evaluation) + "\n");
    });
  });
}

}  // namespace

Action eval_command(CLI::App& parser, config::Request& request) {
  struct Arguments {
    std::optional<std::string> checkpoint;
    std::optional<std::string> predictions;
  };
  const auto arguments = std::make_shared<Arguments>();
  parser
      .add_option(
          "--checkpoint,--model", arguments->checkpoint,
          "A checkpoint, model or run, or a run's best/. Default: the run's newest, else model.pretrained")
      ->type_name("DIR");
  parser.add_option("--predictions", arguments->predictions, "Score this file of predictions instead")
      ->type_name("FILE")
      ->excludes("--checkpoint");
  return [&request, arguments](const comm::World& world) {
    log::reserve_standard_output();
    if (!arguments->checkpoint) require_config(request);
    arguments->predictions ? score_file(world, request, *arguments->predictions)
                           : score_model(world, request, arguments->checkpoint);
  };
}

}  // namespace dstrain::app
