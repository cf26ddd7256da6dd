#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "config/config.h"
#include "config/values.h"

/// How model families and tasks add their names, keys and defaults to the config, which knows none of them.
namespace dstrain::config {

struct FamilySchema;

/// A model's defaults for the tasks that use one kind of head.
struct Recipe {
  std::string head;
  /// Config text, in layers of which later ones win. It fills only what the user left out or set to "auto".
  std::vector<std::string> layers;
};

/// A value of model.name.
struct Preset {
  std::string name;
  std::string summary;
  std::vector<Recipe> recipes;  ///< The first is the default task's.
};

/// What the config.json of pretrained weights says of a family's keys.
struct Weights {
  using Keys = std::map<std::string, Node, std::less<>>;  ///< By dotted path.

  Keys keys;
  std::string source;  ///< The file, for messages.
};

/// What is known beside the config when a family reads its keys. It is read again as more becomes known.
struct ModelContext {
  const FamilySchema* family = nullptr;
  const Weights* weights = nullptr;      ///< Null until their config.json has been read.
  const Node* earlier_config = nullptr;  ///< The resolved config of the run that is being continued.
  bool is_launched = false;              ///< If so, weights that have not been described will not be.
  std::optional<std::int64_t> ranks;
};

struct FamilySchema {
  std::vector<Preset> presets;
  /// Adds its keys under `model`. Families may share keys. Those of other families are refused.
  void (*declare)(KeyTable& keys) = nullptr;
  /// Decides those keys, and fills the family's part of `model`.
  void (*read)(Values& values, const ModelContext& context, Model& model) = nullptr;
};

/// One of the numbers of a task's evaluation, by which train.best_metric can choose a model.
struct Score {
  enum class Better : std::uint8_t { kLower, kHigher };

  std::string name;
  Better better = Better::kHigher;
};

struct TaskSchema {
  std::string name;         ///< The value of model.task.
  std::string head;         ///< It runs on every model that has a recipe for this head.
  bool reads_text = false;  ///< Whether data.tokenizer applies.
  /// Adds its keys under `data`. Tasks may share keys. Those of other tasks have no effect.
  void (*declare)(KeyTable& keys) = nullptr;
  /// Decides those keys, and returns `Data::options`.
  Options (*read)(Values& values, const Model& model) = nullptr;
  std::string recipe = "{}";  ///< Config text that goes on top of the model's recipe.
  /// Every score of its evaluation. The first is the default of train.best_metric.
  std::vector<Score> scores = {{"loss", Score::Better::kLower}, {"perplexity", Score::Better::kLower}};
};

/// What model.pretrained means in a config that has no model.name.
struct ImpliedModel {
  std::string name;
  std::string task;    ///< Empty for the model's default.
  std::string origin;  ///< Of both, for messages.
};

/// All that a config may name. The first preset of the first family is the default model.
class Catalog {
 public:
  using NameWeights = std::function<ImpliedModel(const std::string& weights, Values& values)>;

  Catalog(std::vector<FamilySchema> families, std::vector<TaskSchema> tasks, NameWeights name_weights = {});

  [[nodiscard]] std::optional<ImpliedModel> model_for(const std::string& weights, Values& values) const {
    return name_weights_ ? std::optional(name_weights_(weights, values)) : std::nullopt;
  }
  [[nodiscard]] const KeyTable& keys() const { return keys_; }
  [[nodiscard]] const std::vector<FamilySchema>& families() const { return families_; }
  [[nodiscard]] std::vector<const Preset*> presets() const;
  /// The tasks that a model can do, the default first.
  [[nodiscard]] std::vector<const TaskSchema*> tasks_of(const Preset& preset) const;

 private:
  std::vector<FamilySchema> families_;
  std::vector<TaskSchema> tasks_;
  KeyTable keys_;
  NameWeights name_weights_;
};

/// For a family's `read`: decides the keys at `paths` by `context.weights`, which leave no choice about their
/// shape. Reports the keys that the config states otherwise, in one error that gives the ways out.
void fix_by_weights(Values& values, const ModelContext& context, const Model& model,
                    std::span<const std::string_view> paths);

/// Refuses `value`, which the weights gave to the key at `path`, if the user could not have given it.
void check_saved_value(Values& values, std::string_view path, const Node& value);

/// The keys that a family or a task declares.
KeyTable keys_of(void (*declare)(KeyTable&));

/// The defaults of a model for one of its tasks, as one object whose values have `name` as their place.
Node recipe_of(const Preset& preset, const TaskSchema& task, const std::string& name);

}  // namespace dstrain::config
