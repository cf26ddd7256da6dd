#include <fmt/ranges.h>

#include <algorithm>

#include "base/columns.h"
#include "commands.h"
#include "job/catalog.h"

namespace dstrain::app {
namespace {

struct ModelsArguments {
  std::vector<std::string> names;
  bool all = false;
};

/// A model's row of the table, by the recipe of its default task.
std::vector<std::string> row_of(const config::Preset& preset) {
  std::vector<std::string> tasks;
  for (const config::TaskSchema* task : job::catalog().tasks_of(preset)) tasks.push_back(task->name);
  const config::Node recipe =
      config::recipe_of(preset, *job::catalog().tasks_of(preset).front(), preset.name);
  const auto value = [&](std::string_view path) -> std::string {
    const config::Node* node = recipe.find_path(path);
    if (node == nullptr) return "-";
    return node->is(config::Node::Kind::kText) ? node->text : config::to_line(*node);
  };
  const std::string named = value("model.pretrained");
  const std::string weights = named == "false" ? "random" : named == "-" ? "model.pretrained" : named;
  return {preset.name,
          value("model.layers"),
          value("model.hidden"),
          weights,
          fmt::format("{} {}", value("optimizer.type"), value("optimizer.params.lr")),
          config::join(tasks)};
}

std::string table_of_models() {
  TextTable rows = {
      {"model.name", "layers", "width", "weights", "optimizer", "model.task, the default first"}};
  for (const config::Preset* preset : job::catalog().presets()) rows.push_back(row_of(*preset));
  return align_columns(rows, "<>><") +
         "\nmodel.pretrained alone also picks a model. `dstrain models NAME` prints a model's recipes.\n";
}

std::string recipes_of(const config::Preset& preset) {
  std::string text = fmt::format("{}: {}\n", preset.name, preset.summary);
  for (const config::TaskSchema* task : job::catalog().tasks_of(preset)) {
    text += fmt::format("  task {}\n", task->name);
    const config::Node recipe = config::recipe_of(preset, *task, preset.name);
    for (const config::Node& section : recipe.children)
      text += fmt::format("    {}: {}\n", section.name, config::to_line(section));
  }
  return text;
}

std::string describe_models(const ModelsArguments& arguments) {
  if (arguments.names.empty() && !arguments.all) return table_of_models();
  std::vector<std::string> known;
  std::string text;
  for (const config::Preset* preset : job::catalog().presets()) {
    known.push_back(preset->name);
    if (arguments.all || std::ranges::count(arguments.names, preset->name) > 0) text += recipes_of(*preset);
  }
  for (const std::string& name : arguments.names) {
    if (std::ranges::count(known, name) > 0) continue;
    throw InputError("\"{}\" is an unknown model. {}`dstrain models` lists them", name,
                     config::did_you_mean(name, known));
  }
  return text;
}

}  // namespace

Action models_command(CLI::App& parser, config::Request& /*request*/) {
  const auto arguments = std::make_shared<ModelsArguments>();
  parser.add_option("NAME", arguments->names, "Print the recipes of these models");
  parser.add_flag("--all", arguments->all, "Print the recipes of every model");
  return [arguments](const comm::World& world) { print(world, describe_models(*arguments)); };
}

}  // namespace dstrain::app
