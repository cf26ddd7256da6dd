#include <fmt/format.h>

#include <algorithm>

#include "config/sections.h"

namespace dstrain::config {
namespace {

/// The item whose name is the value of `path`, which has been decided. Reports it if there is none.
template <class Item>
const Item* choose(Values& values, std::string_view path, const std::string& wanted,
                   const std::vector<const Item*>& items, std::string_view what) {
  std::vector<std::string> names;
  for (const Item* item : items) {
    if (item->name == wanted) return item;
    names.push_back(item->name);
  }
  values.refuse(path, fmt::format("which is an unknown {}. {}Use {}.", what, did_you_mean(wanted, names),
                                  join(names, " or ")));
  return nullptr;
}

/// Whether the user has set the key, or the one that switches its subsection, to 0.
bool is_switched_off(const Values& values, const KeyTable& keys, const std::string& path) {
  return std::ranges::any_of(keys.all(), [&](const Key& key) {
    const Node* value = key.is_off_at_zero ? values.given(key.path) : nullptr;
    if (value == nullptr || value->number != 0) return false;
    const std::string section = key.path.substr(0, key.path.rfind('.') + 1);
    return key.path == path || (section != "model." && path.starts_with(section));
  });
}

/// How to leave a preset for its family's model with no sizes of its own, which has the shortest name.
/// It keeps the experts that the preset would have added.
std::string advise_plain_model(const Values& values, const ModelContext& context, const Model& model) {
  constexpr std::string_view kExperts = "model.moe.num_experts";
  std::string plain = model.name;
  for (const Preset& preset : context.family->presets) {
    if (preset.name.size() < plain.size()) plain = preset.name;
  }
  std::string advice = fmt::format("set model.name to \"{}\"", plain);
  const Node* experts = values.keys().find(kExperts) != nullptr ? values.stated(kExperts) : nullptr;
  if (experts != nullptr && values.given(kExperts) == nullptr && !context.weights->keys.contains(kExperts))
    advice += fmt::format(" and {} to {}", kExperts, to_line(*experts));
  return advice;
}

/// Decides model.name, and returns with it the task that the weights imply, if they chose the model.
ImpliedModel take_name(Values& values, const Catalog& catalog) {
  const Node* weights = values.given("model.pretrained");
  if (values.given("model.name") == nullptr && weights != nullptr && weights->is(Node::Kind::kText)) {
    if (std::optional<ImpliedModel> implied = catalog.model_for(weights->text, values)) {
      values.derive("model.name", Node::of_text(implied->name), implied->origin);
      return *implied;
    }
  }
  return {.name = values.take("model.name").text};
}

Lora read_lora(Values& values) {
  constexpr std::string_view kTargets = "model.lora.target_modules";
  if (!values.has_section("model.lora")) return {};
  Lora lora{.rank = values.take_or("model.lora.r", Node::of_whole(Lora::kDefaultRank), "default").integer()};
  if (!lora.is_on()) return lora;
  lora.alpha = values.take("model.lora.alpha").number;
  lora.dropout = values.take("model.lora.dropout").number;
  lora.use_rslora = values.take("model.lora.use_rslora").flag;
  lora.target_modules = values.take_texts(kTargets);
  if (std::erase(lora.target_modules, "all-linear") > 0 && !lora.target_modules.empty())
    values.refuse(kTargets, "but all-linear must stand alone. Remove it, or the others.");
  lora.modules_to_save = values.take_texts("model.lora.modules_to_save");
  return lora;
}

/// Adapters learn little at a rate that is meant for a model's own weights.
void raise_rate_for_lora(Node& recipe) {
  constexpr double kLeastRate = 2e-4;
  Node* rate = &recipe;
  for (const char* name : {"optimizer", "params", "lr"}) rate = rate != nullptr ? rate->find(name) : nullptr;
  if (rate != nullptr) rate->number = std::max(rate->number, kLeastRate);
}

}  // namespace

void fix_by_weights(Values& values, const ModelContext& context, const Model& model,
                    std::span<const std::string_view> paths) {
  const Weights& weights = *context.weights;
  std::vector<std::string> found;
  std::vector<std::string> wanted;
  bool from_user = false;
  bool from_recipe = false;
  for (const std::string_view path : paths) {
    const auto saved = weights.keys.find(path);
    if (saved == weights.keys.end()) continue;
    const Node& actual = saved->second;
    if (values.stated(path) == nullptr || to_line(*values.stated(path)) == to_line(actual)) {
      values.take_or(path, actual, weights.source);
      check_saved_value(values, path, actual);
      continue;
    }
    values.take(path);
    found.push_back(fmt::format("{} {}", path.substr(path.rfind('.') + 1), to_line(actual)));
    wanted.push_back(values.cite(path));
    (values.given(path) != nullptr ? from_user : from_recipe) = true;
  }
  if (found.empty()) return;

  std::vector<std::string> remedies;
  if (from_recipe) remedies.push_back(advise_plain_model(values, context, model));
  if (from_user) remedies.emplace_back("remove your own values of those keys");
  const Node* init_from = values.given("train.init_from");
  const bool is_from_checkpoint = init_from != nullptr && init_from->is(Node::Kind::kText);
  values.report().error(
      weights.source, fmt::format("the weights have {}, but the config has {}. To follow the weights, {}. To "
                                  "start from random weights, {}set model.pretrained to false.",
                                  join(found, " and "), join(wanted, " and "), join(remedies, " and "),
                                  is_from_checkpoint ? "remove train.init_from and " : ""));
}

void check_saved_value(Values& values, std::string_view path, const Node& value) {
  if (const Rule& rule = values.keys().at(path).rule; !coerce(rule, value))
    values.refuse(path, fmt::format("but it must be {}. Use other weights.", describe(rule)));
}

Choice choose_model(Values& values, const Catalog& catalog, Model& model) {
  const ImpliedModel implied = take_name(values, catalog);
  model.name = implied.name;
  const Preset* preset = choose(values, "model.name", model.name, catalog.presets(), "model");
  model.lora = read_lora(values);
  Choice choice;
  if (preset != nullptr) {
    const std::vector<const TaskSchema*> tasks = catalog.tasks_of(*preset);
    const bool is_implied = std::ranges::count(tasks, implied.task, &TaskSchema::name) > 0;
    model.task = values
                     .take_or("model.task", Node::of_text(is_implied ? implied.task : tasks.front()->name),
                              is_implied ? implied.origin : "default")
                     .text;
    choice.task = choose(values, "model.task", model.task, tasks, "task for " + model.name);
  }
  if (choice.task != nullptr) {
    model.head = choice.task->head;
    choice.family = &*std::ranges::find_if(catalog.families(), [&](const FamilySchema& family) {
      return std::ranges::count(family.presets, model.name, &Preset::name) > 0;
    });
    const std::string name = fmt::format("the {} recipe", model.name);
    Node recipe = recipe_of(*preset, *choice.task, name);
    if (model.lora.is_on()) raise_rate_for_lora(recipe);
    values.use_recipe(validate(recipe, catalog.keys(), /*strict=*/true, values.report()), name);
  }
  if (const Node& pretrained = values.take("model.pretrained"); pretrained.is(Node::Kind::kText))
    model.pretrained = pretrained.text;
  model.freeze = values.take_texts("model.freeze");
  return choice;
}

// Were another family's keys merely without effect, the user would believe that another network trains.
void read_model_options(Values& values, const Catalog& catalog, const ModelContext& context, Model& model) {
  context.family->read(values, context, model);
  KeyTable seen = keys_of(context.family->declare);
  for (const FamilySchema& other : catalog.families()) {
    const KeyTable keys = keys_of(other.declare);
    for (const Key& key : keys.all()) {
      if (seen.find(key.path) != nullptr || values.given(key.path) == nullptr ||
          is_switched_off(values, keys, key.path))
        continue;
      values.refuse(key.path,
                    fmt::format("but {} has no such option. Remove it, or set model.name to a model "
                                "that has, such as {}.",
                                model.name, other.presets.front().name));
    }
    seen.merge(keys);
  }
}

}  // namespace dstrain::config
