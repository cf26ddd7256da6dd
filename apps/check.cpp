#include "base/log.h"
#include "base/units.h"
#include "comm/mesh.h"
#include "commands.h"
#include "job/catalog.h"
#include "job/run_search.h"
#include "matrix/section.h"
#include "plan/estimate.h"

namespace dstrain::app {
namespace {

struct CheckArguments {
  bool inputs = false;
  bool all = false;
  bool json = false;
};

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
}

/// What was checked and found good, and what the same config would do in training.
std::string verdict_on(const config::Settings& settings, bool has_read_inputs) {
  const config::Config& config = settings.config();
  const std::int64_t warnings = std::ssize(settings.warnings());
  const std::int64_t fewest = comm::Mesh::fewest_ranks(config);
  const std::string ranks =
      plan::ranks_of(config) % fewest == 0
          ? "on " + counted(plan::ranks_of(config), "rank")
          : fmt::format("but needs a multiple of {} ranks, which --ranks checks", fewest);
  const std::string valid =
      fmt::format("{} valid {}{}", has_read_inputs ? "the config and its inputs are" : "the config is", ranks,
                  warnings > 0 ? ", with " + counted(warnings, "warning") : "");
  if (!has_read_inputs) return fmt::format("OK: {}. To check its data and weights too, add --inputs.", valid);
  return fmt::format("OK: {}. The run has {}, and {} in {}.", valid, counted(config.train.steps, "step"),
                     job::may_continue_a_run(config.train) ? "has begun" : "will be",
                     config.train.output_dir.string());
}

void check(const comm::World& world, config::Request request, const CheckArguments& arguments) {
  if (arguments.json) log::reserve_standard_output();
  if (!request.ranks && world.size() > 1) train_on(world, request);
  config::Settings settings = load_settings(world, request);
  if (request.strict) world.together([&] { matrix::check_section(request, job::catalog().keys()); });
  const auto show = [&](const config::Settings& shown) {
    if (arguments.json) return print(world, shown.to_json());
    print(world,
          fmt::format("{}{}\n{}\n", shown.describe(arguments.all),
                      arguments.all ? "" : "--all also shows the recipe's other values, and the defaults.\n",
                      verdict_on(shown, arguments.inputs)));
  };
  if (arguments.inputs) {
    show(job::open_run(world, settings, cache_request(request, data::CacheUse::kInspect)).job->settings());
  } else {
    job::guess_folder(world, settings);
    world.on_leader([&] {
      const std::optional<std::string> choice = job::open_choice_of_weights(settings);
      if (choice && !job::may_continue_a_run(settings.config().train)) throw InputError("{}", *choice);
    });
    show(settings);
  }
}

}  // namespace

Action check_command(CLI::App& parser, config::Request& request) {
  const auto arguments = std::make_shared<CheckArguments>();
  add_ranks_option(parser, request);
  parser.add_flag("--inputs", arguments->inputs, "Check the data, the cache and the weights too");
  parser.add_flag("--all", arguments->all, "Show every key's value, and not only yours and the main ones");
  parser.add_flag("--json", arguments->json, "Print the resolved config alone");
  return [&request, arguments](const comm::World& world) { check(world, request, *arguments); };
}

}  // namespace dstrain::app
