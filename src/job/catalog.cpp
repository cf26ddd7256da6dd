#include "job/catalog.h"

#include <algorithm>

#include "base/error.h"
#include "job/implied_model.h"

namespace dstrain::job {

const config::Catalog& catalog() {
  static const config::Catalog kCatalog = [] {
    std::vector<config::FamilySchema> families;
    for (const models::Family& family : models::families()) families.push_back(family.schema);
    std::vector<config::TaskSchema> schemas;
    for (const tasks::TaskKind& kind : tasks::kinds()) schemas.push_back(kind.schema);
    return config::Catalog(families, schemas, implied_model);
  }();
  return kCatalog;
}

const config::Preset* preset_with_weights(const std::string& weights) {
  for (const config::Preset* preset : catalog().presets()) {
    const config::Node recipe =
        config::recipe_of(*preset, *catalog().tasks_of(*preset).front(), preset->name);
    const config::Node* named = recipe.find_path("model.pretrained");
    if (named != nullptr && named->is(config::Node::Kind::kText) && named->text == weights) return preset;
  }
  return nullptr;
}

const models::Family& family_of(const config::Model& model) {
  return *std::ranges::find_if(models::families(), [&](const models::Family& family) {
    return std::ranges::count(family.schema.presets, model.name, &config::Preset::name) > 0;
  });
}

const tasks::TaskKind& task_of(const config::Model& model) {
  return *std::ranges::find(tasks::kinds(), model.task,
                            [](const tasks::TaskKind& kind) { return kind.schema.name; });
}

const std::string& default_task(const std::string& head) {
  return std::ranges::find(tasks::kinds(), head, [](const tasks::TaskKind& kind) { return kind.schema.head; })
      ->schema.name;
}

models::Identity identify(const models::HubConfig& pretrained, std::span<const std::string> tensors) {
  for (const models::Family& family : models::families()) {
    if (const std::optional<models::Identity> identity = family.identify(pretrained, tensors))
      return *identity;
  }
  throw InputError(R"({}: "model_type" is "{}", and dstrain has no such model; `dstrain models` lists them)",
                   pretrained.file().string(), pretrained.text("model_type", ""));
}

}  // namespace dstrain::job
