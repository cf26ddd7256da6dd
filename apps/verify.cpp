#include <nlohmann/json.hpp>

#include "base/log.h"
#include "commands.h"
#include "config/report.h"
#include "matrix/comparison.h"
#include "matrix/section.h"
#include "train/scratch.h"

namespace dstrain::app {
namespace {

using matrix::Comparison;
using matrix::Trial;

struct Verification {
  Trial configured;
  Trial plain;
  std::int64_t compared = 0;  ///< How many of the updates.
  Comparison comparison;
};

// What a compressed optimizer sends depends on the number of ranks, so only its start can be compared.
Verification check_against_plain(Trial configured, const fs::path& folder, std::optional<double> tolerance) {
  Trial plain = matrix::run_plain(configured, folder);
  const std::optional<config::Compression> compression = configured.config.compression;
  const std::int64_t compared = compression ? compression->freeze_step : std::ssize(configured.updates);
  Comparison comparison = compression ? matrix::compare_start(configured, plain, tolerance, compared)
                                      : matrix::compare(configured, plain, tolerance);
  return {std::move(configured), std::move(plain), compared, std::move(comparison)};
}

std::string to_json(const Verification& result, int ranks) {
  using Json = nlohmann::ordered_json;
  const auto run_of = [](const Trial& trial) {
    Json run = {{"notes", trial.notes}};
    for (const Trial::Update& update : trial.updates)
      run["updates"].push_back(
          {{"step", update.step}, {"loss", update.loss}, {"grad_norm", update.grad_norm}});
    return run;
  };
  Json object = {{"agree", result.comparison.mismatch.empty()},
                 {"ranks", ranks},
                 {"device", result.configured.device},
                 {"compared_updates", result.compared}};
  for (const matrix::Difference& d : result.comparison.differences)
    object["differences"][d.name] = {{"largest", d.size}, {"tolerance", d.tolerance}, {"where", d.where}};
  object["configured"] = run_of(result.configured);
  object["plain"] = run_of(result.plain);
  return object.dump() + "\n";
}

std::string describe(const Verification& result) {
  constexpr std::string_view kRow = "{:>6} {:>13.7g} {:>13.7g} {:>13.7g} {:>13.7g}{}\n";
  std::string text;
  const auto add_notes = [&](std::string_view title, const Trial& trial) {
    if (!trial.notes.empty()) text += fmt::format("{}: {}\n", title, config::join(trial.notes));
  };
  add_notes("as configured", result.configured);
  add_notes("plain", result.plain);
  text += fmt::format("{:>6} {:>13} {:>13} {:>13} {:>13}\n", "step", "loss", "plain", "grad_norm", "plain");
  for (std::int64_t i = 0; i < std::ssize(result.configured.updates); ++i) {
    const Trial::Update& own = result.configured.updates[i];
    const Trial::Update& plain = result.plain.updates[i];
    text += fmt::format(kRow, own.step, own.loss, plain.loss, own.grad_norm, plain.grad_norm,
                        i < result.compared ? "" : "  compressed, so not compared");
  }
  text += "largest differences:\n";
  for (const matrix::Difference& d : result.comparison.differences) {
    text += fmt::format("  {:<10} {:<8.2g} tolerance {:<7g} {:<7}{}\n", d.name, d.size, d.tolerance,
                        d.is_tolerable() ? "ok" : "FAILED", d.where);
  }
  if (result.comparison.mismatch.empty())
    text += fmt::format("verified: {} updates on {} agree with one plain rank\n", result.compared,
                        result.configured.device);
  return text;
}

void verify(const comm::World& world, config::Request request, bool json) {
  if (json) log::reserve_standard_output();
  train_on(world, request);
  if (load_settings(world, request).config().diloco) {
    log::info("DiLoCo is left out, since no single rank gives its result: all ranks train as one worker");
    request.overrides.emplace_back("train.diloco=null");
  }
  matrix::Options options;
  world.together([&] { options = matrix::read_options(request); });

  const train::Scratch scratch(world);
  log::info("making {} updates as configured, on {} rank{}", options.updates, world.size(),
            world.size() == 1 ? "" : "s");
  Trial configured = matrix::run_trial(world, request, options.updates, scratch.path() / "configured");
  log::info("making them again on one plain rank");
  world.on_leader([&] {
    const Verification result =
        check_against_plain(std::move(configured), scratch.path() / "plain", options.tolerance);
    print(world, json ? to_json(result, world.size()) : describe(result));
    if (!result.comparison.mismatch.empty())
      throw SystemError("the run as configured disagrees with one plain rank: {}",
                        result.comparison.mismatch);
  });
}

}  // namespace

Action verify_command(CLI::App& parser, config::Request& request) {
  const auto json = std::make_shared<bool>();
  parser.add_flag("--json", *json, "Print the differences as JSON");
  return [&request, json](const comm::World& world) { verify(world, request, *json); };
}

}  // namespace dstrain::app
