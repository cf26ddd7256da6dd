#include "job/predict.h"

#include "base/log.h"
#include "base/units.h"
#include "commands.h"
#include "job/prediction_file.h"
#include "job/trained_model.h"

namespace dstrain::app {
namespace {

using tasks::dump;

struct PredictArguments {
  std::optional<std::string> checkpoint;
  std::map<std::string, std::string> task_flags;
  std::int64_t top = 0;
  bool json = false;
  std::optional<std::string> input;
  std::optional<std::string> output;
  bool overwrite = false;

  [[nodiscard]] tasks::Query query() const { return {task_flags, std::max<std::int64_t>(1, top)}; }
};

/// How a run was laid out and stepped says nothing of how to use its model, and may not suit this machine.
constexpr const char* kTrainingOnly[] = {
    "fp16",        "bf16",      "data_types", "communication_data_type", "model.dtype",     "data.dtype",
    "debug",       "optimizer", "scheduler",  "zero_optimization",       "train.init_from", "train.device",
    "model.freeze"};

config::Request request_for(const comm::World& world, const config::Request& given,
                            const std::optional<std::string>& checkpoint) {
  if (!checkpoint && given.files.empty() && given.overrides.empty())
    throw InputError("no model was given. Name a run or its model with --model");
  config::Request request =
      job::with_trained_model(world, given, checkpoint, cache_request(given, data::CacheUse::kInspect));
  if (!given.files.empty()) return request;
  for (const char* key : kTrainingOnly)
    request.overrides.insert(request.overrides.begin(), fmt::format("{}=null", key));
  return request;
}

std::string to_text(const tasks::Prediction& prediction, bool lists_candidates) {
  std::string text = nlohmann::ordered_json::parse(dump(prediction.text)).get<std::string>() + "\n";
  if (!lists_candidates) return text;
  for (const std::vector<tasks::Candidate>& candidates : prediction.candidates) {
    text += "\n";
    for (const tasks::Candidate& candidate : candidates)
      text += fmt::format("{:7.2f}%  {}\n", 100 * candidate.probability, dump(candidate.text));
  }
  return text;
}

void add_task_flag(CLI::App& parser, const tasks::QueryFlag& flag,
                   std::map<std::string, std::string>& values) {
  using Type = tasks::QueryFlag::Type;
  if (parser.get_option_no_throw(flag.name) != nullptr) return;
  CLI::Option* option = parser.add_option_function<std::string>(
      flag.alias.empty() ? flag.name : flag.name + "," + flag.alias,
      [&](const std::string& value) { values[flag.name] = value; }, flag.help);
  if (flag.type == Type::kFile) option->type_name("FILE");
  if (flag.type == Type::kWhole)
    option->type_name("INT")->check(
        CLI::Range(static_cast<std::int64_t>(flag.min), static_cast<std::int64_t>(flag.max)));
  if (flag.type == Type::kReal) option->type_name("FLOAT")->check(CLI::Range(flag.min, flag.max));
}

void answer_query(const comm::World& world, const config::Request& request,
                  const PredictArguments& arguments) {
  world.on_leader([&] {
    const tasks::Prediction prediction =
        job::predict(request_for(comm::World::alone(), request, arguments.checkpoint), arguments.query());
    print(world, arguments.json ? dump(prediction.json) + "\n" : to_text(prediction, arguments.top > 0));
  });
}

void answer_file(const comm::World& world, const config::Request& request,
                 const PredictArguments& arguments) {
  const fs::path input = arguments.input.value();
  const std::string output = arguments.output.value_or("-");
  std::optional<job::PredictionFile> file;
  world.on_leader([&] {
    if (output != "-") file.emplace(output, input, arguments.overwrite);
  });
  const std::int64_t rows =
      job::predict_file(world, request_for(world, request, arguments.checkpoint), arguments.query(), input,
                        [&](std::string_view lines) { file ? file->write(lines) : print(world, lines); });
  world.on_leader([&] {
    if (!file) return;
    file->commit();
    log::info("wrote {} line{} to {}", format_count(rows), rows == 1 ? "" : "s", output);
  });
}

}  // namespace

Action predict_command(CLI::App& parser, config::Request& request) {
  const auto arguments = std::make_shared<PredictArguments>();
  parser
      .add_option("--checkpoint,--model", arguments->checkpoint,
                  "A checkpoint, model or run, or a run's best/")
      ->type_name("DIR");
  CLI::Option* input = parser
                           .add_option("--input", arguments->input,
                                       "Answer each row of a table or a text, or each image of a folder")
                           ->type_name("FILE");
  CLI::Option* output = parser
                            .add_option("--output", arguments->output,
                                        "Write a line of JSON for each row here. Default: print them")
                            ->type_name("FILE")
                            ->needs(input);
  parser.add_flag("--overwrite", arguments->overwrite, "Replace --output even if dstrain did not write it")
      ->needs(output);
  for (const tasks::TaskKind& kind : tasks::kinds()) {
    for (const tasks::QueryFlag& flag : kind.flags) add_task_flag(parser, flag, arguments->task_flags);
  }
  parser.add_option("--top", arguments->top, "List this many candidates, with their probabilities")
      ->check(CLI::Range(1, 1000));
  parser.add_flag("--json", arguments->json, "Print the result as JSON");
  return [&request, arguments](const comm::World& world) {
    log::reserve_standard_output();
    (arguments->input ? answer_file : answer_query)(world, request, *arguments);
  };
}

}  // namespace dstrain::app
