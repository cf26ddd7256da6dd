#include <CLI/CLI.hpp>
#include <csignal>
#include <functional>
#include <sstream>

#include "base/log.h"
#include "base/shipped.h"
#include "comm/versions.h"
#include "commands.h"

namespace dstrain::app {
namespace {

void add_config_options(CLI::App& command, config::Request& request) {
  command
      .add_option("--config,--deepspeed_config", request.files,
                  "A DeepSpeed config. Repeat it to layer files; later wins")
      ->type_name("FILE")
      ->allow_extra_args(false);
  command.add_option("--set", request.overrides, "Override one key. The value is JSON, or else a string")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  command.add_flag("--strict", request.strict, "Refuse unknown keys, even where DeepSpeed ignores them");
}

std::string version() {
  std::string text = "dstrain " DSTRAIN_VERSION;
  for (const std::string& line : comm::library_versions()) text += "\n" + line;
  return text;
}

/// What the command line asks for. It is read before MPI starts, since most commands can do without.
struct Command {
  std::function<void(const comm::World&)> run;
  bool needs_all_ranks = false;
};

Command refusal(const InputError& error) {
  return {[error](const comm::World& /*world*/) { throw error; }};
}

Command parse(int argc, char** argv) {
  Arguments arguments;
  CLI::App app("Trains a model from a DeepSpeed config: alone, or as one of the ranks of mpirun or srun.",
               "dstrain");
  app.set_version_flag("--version", version);
  app.require_subcommand(0, 1);
  app.footer(
      "Exit status: 0 done, 2 bad config or input, 3 diverged, 75 interrupted and saved, 1 anything else.");
  add_config_options(app, arguments.request);
  const auto add_command = [&](const char* name, const char* description) {
    CLI::App* command = app.add_subcommand(name, description);
    command->fallthrough();
    command->footer("Also takes --config, --set and --strict: see dstrain --help.");
    return command;
  };

  add_command("train", "Train, which is also what no subcommand does");
  CLI::App* checking = add_command("check", "Validate a config, and print each value with its origin");
  checking->add_option("--ranks", arguments.request.ranks, "The number of ranks that will train")
      ->check(CLI::Range(1, 1 << 20));
  checking->add_flag("--inputs", arguments.inputs, "Check the data, the cache and the weights too");
  checking->add_flag("--json", arguments.json, "Print the resolved config alone");
  CLI::App* planning =
      add_command("plan", "Estimate memory and traffic at every ZeRO stage, and say which to pick");
  planning->add_option("--ranks", arguments.request.ranks, "The number of ranks that will train")
      ->check(CLI::Range(1, 1 << 20));
  planning
      ->add_option("--device-memory", arguments.device_memory,
                   "Plan for GPUs of this size, such as 11GB or 80GiB")
      ->type_name("SIZE");
  planning->add_option("--host-memory", arguments.host_memory, "The memory that the job may use on each host")
      ->type_name("SIZE");
  planning->add_option("--ranks-per-host", arguments.ranks_per_host, "Default: all of them, up to 8")
      ->check(CLI::Range(1, 1 << 20));
  planning
      ->add_option("--link-speed", arguments.link_speed,
                   "Predict step times over links of this speed, such as 10Gbit")
      ->type_name("RATE");
  planning
      ->add_option("--compute-ms", arguments.compute_ms, "The measured time of one rank's share of a step")
      ->check(CLI::PositiveNumber);
  planning->add_flag("--json", arguments.json, "Print the plan as JSON");
  const CLI::App* preparing = add_command("prepare", "Tokenise the data into the cache");
  CLI::App* evaluating = add_command("eval", "Score a trained model, and print the result as JSON");
  CLI::Option* checkpoint =
      evaluating
          ->add_option("--checkpoint", arguments.checkpoint,
                       "A checkpoint, model or run. Default: the run's newest, else model.pretrained")
          ->type_name("DIR");
  evaluating->add_option("--predictions", arguments.predictions, "Score this SQuAD predictions file instead")
      ->type_name("FILE")
      ->excludes(checkpoint);
  CLI::App* predicting = add_command("predict", "Answer a question, continue a text or label an image");
  predicting->add_option("--checkpoint,--model", arguments.checkpoint, "A checkpoint, model or run folder")
      ->type_name("DIR");
  predicting->add_option("--question", arguments.question, "A question about the context");
  CLI::Option* context =
      predicting->add_option("--context", arguments.context, "The text that holds the answer");
  predicting->add_option("--context-file", arguments.context_file, "A file with that text")
      ->type_name("FILE")
      ->excludes(context);
  predicting->add_option("--text,--prompt", arguments.text,
                         "A text to continue, or one with [MASK] to fill in");
  predicting->add_option("--image", arguments.image, "An image to label")->type_name("FILE");
  predicting->add_option("--max-new-tokens", arguments.max_new_tokens, "The most tokens to add to a text")
      ->check(CLI::Range(1, 1 << 16));
  predicting
      ->add_option("--temperature", arguments.temperature, "0 takes the likeliest token; more draws one")
      ->check(CLI::Range(0.0, 100.0));
  predicting->add_option("--top", arguments.top, "List this many candidates, with their probabilities")
      ->check(CLI::Range(1, 1000));
  predicting->add_flag("--json", arguments.json, "Print the result as JSON");
  const CLI::App* combining = add_command("matrix", "Run the combinations in the config's matrix section");
  CLI::App* verifying = add_command("verify", "Compare a few updates with those of one plain rank");
  verifying->add_flag("--json", arguments.json, "Print the differences as JSON");
  CLI::App* exporting =
      app.add_subcommand("export", "Write a checkpoint's weights as Transformers reads them");
  exporting->add_option("CHECKPOINT", arguments.checkpoint, "A checkpoint, or a run for its newest")
      ->required();
  exporting->add_option("DIR", arguments.output, "The folder to write")->required();
  CLI::App* reporting = app.add_subcommand("report", "Draw the curves of runs on one offline page");
  reporting->add_option("RUN_DIR", arguments.folders, "The runs' output folders")->required();
  reporting->add_option("-o,--output", arguments.output, "The HTML file to write")
      ->type_name("FILE")
      ->required();
  CLI::App* describing = app.add_subcommand("schema", "Print a JSON Schema of the config, for editors");
  describing->add_flag("--markdown", arguments.markdown, "Print the reference page instead");
  const CLI::App* listing = app.add_subcommand("models", "List the models and their recipes");

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& answer) {
    std::ostringstream text;
    app.exit(answer, text, text);
    return {[answer = text.str()](const comm::World& world) { print(world, answer); }};
  } catch (const CLI::ParseError& error) {
    return refusal(InputError("{}. See dstrain --help", error.what()));
  }

  using Action = void(const comm::World&, const Arguments&);
  const auto on_any_rank = [&](Action* action) {
    return Command{[action, arguments](const comm::World& world) { action(world, arguments); }};
  };
  const auto on_all_ranks = [&](Action* action) { return Command{on_any_rank(action).run, true}; };
  if (listing->parsed()) return {list_models};
  if (describing->parsed()) return on_any_rank(print_schema);
  if (exporting->parsed()) return on_any_rank(export_model);
  if (reporting->parsed()) return on_any_rank(report);
  if (arguments.request.files.empty() && arguments.request.overrides.empty() && !arguments.checkpoint) {
    if (predicting->parsed())
      return refusal(InputError("no model was given. Name a run or its model with --model"));
    return refusal(InputError("no config was given. Try dstrain --config {}, or see dstrain --help",
                              shipped("configs/quickstart.json")));
  }
  if (checking->parsed()) return on_any_rank(check);
  if (planning->parsed()) return on_any_rank(show_plan);
  if (preparing->parsed()) return on_any_rank(prepare);
  if (evaluating->parsed()) return on_all_ranks(eval);
  if (predicting->parsed()) return on_any_rank(predict);
  if (combining->parsed()) return on_all_ranks(run_matrix);
  if (verifying->parsed()) return on_all_ranks(verify);
  return on_all_ranks(train);
}

}  // namespace
}  // namespace dstrain::app

int main(int argc, char** argv) {
  using namespace dstrain;
  // A closed log must not end a run, and a file-size limit must end it with a message.
  for (const int signal : {SIGPIPE, SIGXFSZ}) static_cast<void>(std::signal(signal, SIG_IGN));
  try {
    const app::Command command = app::parse(argc, argv);
    const comm::World world(command.needs_all_ranks);
    try {
      command.run(world);
    } catch (...) {
      world.fail(comm::current_error());
    }
  } catch (const std::exception& error) {
    log::write(log::Level::kError, error.what());
    return static_cast<int>(ExitStatus::kFailed);
  }
  return static_cast<int>(ExitStatus::kDone);
}
