// Parses the command line, starts MPI if the command needs it, and runs the command.

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <sstream>

#include "base/log.h"
#include "comm/device/memory.h"
#include "commands.h"
#include "job/model_request.h"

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

struct Command {
  enum class Config : std::uint8_t { kNone, kOptional, kRequired };

  const char* name;
  const char* description;
  Action (*define)(CLI::App& parser, config::Request& request);
  Config config = Config::kNone;
  bool needs_all_ranks = false;  ///< The others can do without starting MPI.
};

using enum Command::Config;

constexpr Command kCommands[] = {
    {"train", "Train, which is also what no subcommand does", train_command, kRequired, true},
    {"check", "Validate a config, and say what it will do", check_command, kRequired},
    {"plan", "Estimate memory, traffic and speed in each layout, and say which to pick", plan_command,
     kRequired},
    {"prepare", "Tokenise the data into the cache", prepare_command, kRequired},
    {"eval", "Score a trained model, and print the result as JSON", eval_command, kOptional, true},
    {"predict", "Run a trained model on one input, or on each row of a file", predict_command, kOptional},
    {"matrix", "Run the combinations in the config's matrix section", matrix_command, kRequired, true},
    {"verify", "Compare a few updates with those of one plain rank", verify_command, kRequired, true},
    {"export", "Write a whole model as Transformers reads it, merging any adapter", export_command},
    {"report", "Draw the curves of runs on one offline page", report_command},
    {"schema", "Print a JSON Schema of the config, for editors", schema_command},
    {"models", "List the models, or print their recipes", models_command},
};

/// What the command line asks for.
struct Invocation {
  Action run;
  bool needs_all_ranks = false;
};

/// It comes before MPI starts, so help and errors are returned as actions, for the leader alone to print.
Invocation parse(int argc, char** argv, config::Request& request) {
  CLI::App app("Trains a model from a DeepSpeed config: alone, or as one of the ranks of mpirun or srun.",
               "dstrain");
  app.set_version_flag("--version", version);
  app.require_subcommand(0, 1);
  app.footer(
      "Exit status: 0 done, 2 bad config or input, 3 diverged, 75 interrupted and saved, 1 anything else.");
  add_config_options(app, request);
  std::vector<Action> actions;
  for (const Command& command : kCommands) {
    CLI::App* parser = app.add_subcommand(command.name, command.description);
    if (command.config != kNone)
      parser->fallthrough()->footer("Also takes --config, --set and --strict: see dstrain --help.");
    actions.push_back(command.define(*parser, request));
  }
  const auto refusal = [](const InputError& error) {
    return Invocation{[error](const comm::World& /*world*/) { throw error; }};
  };
  try {
    app.parse(argc, argv);
    std::size_t chosen = std::size(kCommands) - 1;
    while (chosen > 0 && !app.got_subcommand(kCommands[chosen].name)) --chosen;
    if (kCommands[chosen].config == kRequired) require_config(request);
    const auto run = [&request, action = actions[chosen]](const comm::World& world) {
      world.together([&] { request = job::with_starting_adapter(request); });
      action(world);
    };
    return {run, kCommands[chosen].needs_all_ranks};
  } catch (const CLI::Success& answer) {
    std::ostringstream text;
    app.exit(answer, text, text);
    return {[answer = text.str()](const comm::World& world) { print(world, answer); }};
  } catch (const CLI::ParseError& error) {
    return refusal(InputError("{}. See dstrain --help", error.what()));
  } catch (const InputError& error) {
    return refusal(error);
  }
}

}  // namespace
}  // namespace dstrain::app

int main(int argc, char** argv) {
  using namespace dstrain;
  // Skips the libraries' destructors, in which LibTorch takes 0.1 s to unregister its operators. Exit
  // handlers that are registered later, such as a profiler's, still run.
  on_exit(
      [](int status, void* /*argument*/) {
        static_cast<void>(std::fflush(nullptr));
        std::_Exit(status);
      },
      nullptr);
  // A closed log must not end a run, and a file-size limit must end it with a message.
  for (const int signal : {SIGPIPE, SIGXFSZ}) static_cast<void>(std::signal(signal, SIG_IGN));
  try {
    config::Request request;
    const app::Invocation command = app::parse(argc, argv, request);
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
