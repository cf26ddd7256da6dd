#include <fmt/format.h>

#include <algorithm>

#include "base/files.h"
#include "config/sections.h"

namespace dstrain::config {
namespace {

bool is_synthetic(const std::vector<std::string>& sources) {
  return std::ranges::find(sources, "synthetic") != sources.end();
}

std::vector<std::string> read_sources(Values& values, std::string_view path) {
  std::vector<std::string> sources = values.take_texts(path);
  if (is_synthetic(sources) && sources.size() > 1) {
    values.refuse(
        path, "but synthetic data cannot be mixed with files. For a file of that name, write ./synthetic.");
  }
  return sources;
}

std::vector<std::string> read_eval_sources(Values& values, const std::vector<std::string>& train,
                                           double fraction) {
  if (fraction > 0) {
    const Node* named = values.given("data.eval");
    if (named == nullptr || named->children.empty()) {
      values.derive("data.eval", values.keys().at("data.eval").fallback,
                    "data.eval_fraction takes its place");
      return {};
    }
    values.refuse(
        "data.eval_fraction",
        fmt::format("but {} names the evaluation data. Leave out one of the two.", values.cite("data.eval")));
  }
  if (values.given("data.eval") == nullptr && is_synthetic(train)) {
    values.derive("data.eval", values.decisions().at("data.train").value, "follows data.train");
    return train;
  }
  if (values.given("data.train") != nullptr) values.drop_recipe("data.eval");
  return read_sources(values, "data.eval");
}

std::optional<std::string> read_tokenizer(Values& values, const Model& model, const Data& data,
                                          bool weights_have_tokenizer) {
  if (values.given("data.tokenizer") != nullptr) return values.take("data.tokenizer").text;
  const bool is_all_synthetic = is_synthetic(data.train) && (data.eval.empty() || is_synthetic(data.eval));
  const Node* checkpoint = values.given("train.init_from");
  const bool names_weights = model.pretrained && values.given("model.pretrained") != nullptr;
  if (checkpoint != nullptr && !names_weights) {
    // Version 0.1.0 took the recipe's, and the runs that it began are found by that.
    const Node recipes = model.pretrained   ? Node::of_text(*model.pretrained)
                         : is_all_synthetic ? Node()
                                            : values.take("data.tokenizer");
    values.derive("data.tokenizer", Node::of_text(checkpoint->text), "the checkpoint's");
    values.identify_as("data.tokenizer", to_line(recipes));
    return checkpoint->text;
  }
  if (model.pretrained && weights_have_tokenizer)
    return values.derive("data.tokenizer", Node::of_text(*model.pretrained), "the weights'").text;
  if (is_all_synthetic) {
    values.derive("data.tokenizer", Node(), "the synthetic task has its own");
    return std::nullopt;
  }
  if (values.stated("data.tokenizer") == nullptr && !values.is_refused("data.") &&
      !values.is_refused("model.pretrained")) {
    values.refuse("model.name", "which has no tokenizer of its own. Set data.tokenizer or model.pretrained.");
  }
  return values.take("data.tokenizer").text;
}

}  // namespace

Data read_data(Values& values, const Model& model, const TaskSchema* task, bool weights_have_tokenizer) {
  Data data;
  data.train = read_sources(values, "data.train");
  if (data.train.empty() && values.has_recipe() && !values.is_refused("data.train")) {
    values.refuse("model.name", "whose recipe names no data. Set data.train.");
  }
  data.eval_fraction = values.take("data.eval_fraction").number;
  data.eval = read_eval_sources(values, data.train, data.eval_fraction);
  data.max_examples = values.take("data.max_examples").whole;
  if (task == nullptr) return data;
  if (task->read != nullptr) data.options = task->read(values, model);
  if (task->reads_text) data.tokenizer = read_tokenizer(values, model, data, weights_have_tokenizer);
  data.cache_dir =
      values.take_or("data.cache_dir", Node::of_text(user_cache_folder() / "dstrain/data"), "default").text;
  data.require_cache = values.take("data.require_cache").flag;
  return data;
}

}  // namespace dstrain::config
