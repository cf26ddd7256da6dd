#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "config/keys.h"
#include "config/layers.h"
#include "config/parser.h"
#include "config/sections.h"

namespace dstrain::config {
namespace {

/// The kernels move 8 values at a time, and the attention kernels take heads up to this wide.
constexpr std::int64_t kWidthMultiple = 8;
constexpr std::int64_t kMaxHeadWidth = 128;

constexpr std::string_view kFfn = "model.ffn";
constexpr std::string_view kPreLayerNorm = "model.pre_layer_norm";
constexpr std::string_view kDropout = "model.dropout";

struct Size {
  std::string_view path;
  std::int64_t Model::* in_model;
  std::int64_t ModelSizes::* in_weights;
};

constexpr auto kSizes = std::to_array<Size>({
    {"model.layers", &Model::layers, &ModelSizes::layers},
    {"model.hidden", &Model::hidden, &ModelSizes::hidden},
    {"model.heads", &Model::heads, &ModelSizes::heads},
    {"model.ffn", &Model::ffn, &ModelSizes::ffn},
    {"model.max_positions", &Model::max_positions, &ModelSizes::max_positions},
});

/// The item of `items` whose `name` is the value of `path`, which has been decided. Reports it if there is
/// none.
template <class Item>
const Item* choose(Values& values, std::string_view path, const std::string& wanted,
                   const std::vector<Item>& items, std::string Item::* name, std::string_view what) {
  std::vector<std::string> names;
  for (const Item& item : items) {
    if (item.*name == wanted) return &item;
    names.push_back(item.*name);
  }
  values.refuse(path, fmt::format("which is an unknown {}. {}Use {}.", what, did_you_mean(wanted, names),
                                  join(names, " or ")));
  return nullptr;
}

void select_recipe(Values& values, const Catalog& catalog, Model& model) {
  model.name = values.take("model.name").text;
  const CatalogEntry* entry = choose(values, "model.name", model.name, catalog, &CatalogEntry::name, "model");
  if (entry == nullptr) return;
  model.task = values.take_or("model.task", Node::of_text(entry->recipes.front().task), "default").text;
  const Recipe* recipe =
      choose(values, "model.task", model.task, entry->recipes, &Recipe::task, "task for " + model.name);
  if (recipe == nullptr) return;

  const std::string name = fmt::format("the {} recipe", model.name);
  Node merged = Node::object();
  for (const std::string& layer : recipe->layers) merge(merged, parse_config(layer, name, values.report()));
  values.use_recipe(screen(merged, /*strict=*/true, values.report()), name);
}

/// The model of the same family that has no sizes of its own. Its name is the shortest inside the others':
/// bert for bert-large, and gpt for gpt2-xl and moe-gpt.
std::string plain_name(const Catalog& catalog, const std::string& name) {
  std::string plain = name;
  for (const CatalogEntry& entry : catalog) {
    if (entry.name.size() < plain.size() && name.find(entry.name) != std::string::npos) plain = entry.name;
  }
  return plain;
}

/// How to leave a preset for its plain model, without losing the experts that the preset would have added.
std::string advise_plain_model(const Values& values, const Catalog& catalog, const Weights& weights,
                               const Model& model) {
  constexpr std::string_view kExperts = "model.moe.num_experts";
  std::string advice = fmt::format("set model.name to \"{}\"", plain_name(catalog, model.name));
  const Node* experts = values.stated(kExperts);
  if (experts != nullptr && values.given(kExperts) == nullptr && weights.sizes.moe.num_experts == 0) {
    advice += fmt::format(" and {} to {}", kExperts, to_line(*experts));
  }
  return advice;
}

/// The keys that the weights leave no choice about, with the weights' values.
std::vector<std::pair<std::string_view, Node>> fixed_by(const ModelSizes& sizes, const Model& model) {
  std::vector<std::pair<std::string_view, Node>> fixed;
  fixed.reserve(kSizes.size());
  for (const Size& size : kSizes) fixed.emplace_back(size.path, Node::of_whole(sizes.*size.in_weights));
  if (model.task != kLmTask) {
    fixed.emplace_back(kPreLayerNorm, Node::of_flag(sizes.pre_layer_norm));
  } else if (sizes.moe.num_experts > 0) {
    fixed.emplace_back("model.moe.num_experts", Node::of_whole(sizes.moe.num_experts));
    fixed.emplace_back("model.moe.every", Node::of_whole(sizes.moe.every));
    fixed.emplace_back("model.moe.use_residual", Node::of_flag(sizes.moe.use_residual));
  }
  return fixed;
}

void adopt(Values& values, const Catalog& catalog, const Weights& weights, Model& model) {
  for (const Size& size : kSizes) model.*size.in_model = weights.sizes.*size.in_weights;
  std::vector<std::string> found;
  std::vector<std::string> wanted;
  bool from_user = false;
  bool from_recipe = false;
  for (const auto& [path, actual] : fixed_by(weights.sizes, model)) {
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
  if (from_recipe) remedies.push_back(advise_plain_model(values, catalog, weights, model));
  if (from_user) remedies.emplace_back("remove your own values of those keys");
  const Node* init_from = values.given("train.init_from");
  const bool is_from_checkpoint = init_from != nullptr && init_from->is(Node::Kind::kText);
  values.report().error(
      weights.source, fmt::format("the weights have {}, but the config has {}. To follow the weights, {}. To "
                                  "start from random weights, {}set model.pretrained to false.",
                                  join(found, " and "), join(wanted, " and "), join(remedies, " and "),
                                  is_from_checkpoint ? "remove train.init_from and " : ""));
}

void read_sizes(Values& values, Model& model) {
  const bool widens_hidden = model.task == kLmTask && values.stated(kFfn) == nullptr;
  std::vector<std::string> missing;
  for (const Size& size : kSizes) {
    if (values.stated(size.path) != nullptr) {
      model.*size.in_model = values.take(size.path).integer();
    } else if (model.pretrained) {
      values.defer(size.path, "the weights'");
    } else if (!values.is_refused(size.path) && (size.path != kFfn || !widens_hidden)) {
      missing.emplace_back(size.path);
    }
  }
  // A width that is refused would only be refused again here.
  if (widens_hidden && model.hidden % kWidthMultiple == 0) {
    model.ffn = 4 * model.hidden;  // It also serves for weights that come without a config.json.
    if (!model.pretrained) values.derive(kFfn, Node::of_whole(model.ffn), "4 x model.hidden");
  }
  if (!missing.empty() && values.has_recipe() && !values.is_refused("model.pretrained")) {
    values.refuse("model.name",
                  fmt::format("which takes its sizes from pretrained weights. Set model.pretrained, "
                              "or give {}.",
                              join(missing, " and ")));
  }
}

bool read_pre_layer_norm(Values& values, const Model& model, const std::optional<Weights>& weights) {
  if (model.task == kLmTask) {
    if (!values.take_or(kPreLayerNorm, Node::of_flag(true), "as in every GPT").flag) {
      values.refuse(kPreLayerNorm, "but a GPT always has LayerNorm before each sublayer. Remove it.");
    }
    return true;
  }
  if (weights) return weights->sizes.pre_layer_norm;
  const bool is_before = values.take(kPreLayerNorm).flag;
  if (model.pretrained && values.stated(kPreLayerNorm) == nullptr)
    values.defer(kPreLayerNorm, "the weights'");
  return is_before;
}

/// Sizes that are not known yet are 0, and pass.
void check_widths(Values& values, const Model& model) {
  for (const auto& [path, width] :
       {std::pair("model.hidden", model.hidden), std::pair("model.ffn", model.ffn)}) {
    if (width % kWidthMultiple == 0) continue;
    values.refuse(path, fmt::format("but it must be a multiple of {}, such as {}.", kWidthMultiple,
                                    (width / kWidthMultiple + 1) * kWidthMultiple));
  }
  if (model.hidden <= 0 || model.heads <= 0 || model.hidden % kWidthMultiple != 0) return;
  if (values.is_refused("model.hidden") || values.is_refused("model.heads")) return;
  std::vector<std::string> fitting;
  for (std::int64_t width = kMaxHeadWidth; width > 0; width -= kWidthMultiple) {
    if (model.hidden == model.heads * width) return;
    if (model.hidden % width == 0) fitting.push_back(fmt::to_string(model.hidden / width));
  }
  values.refuse(
      "model.heads",
      fmt::format("but it must divide {} into heads whose width is a multiple of {} and at "
                  "most {}. Use {} heads.",
                  values.cite("model.hidden"), kWidthMultiple, kMaxHeadWidth, join(fitting, " or ")));
}

/// The user's dropout, else the weights', else the recipe's. Where the weights have several rates, the key
/// stays "auto", the model takes each from their config.json, and the highest is returned.
double read_dropout(Values& values, const Model& model, const std::optional<Weights>& weights,
                    const std::optional<EarlierRun>& earlier) {
  const Node stated = values.take(kDropout);
  if (values.given(kDropout) != nullptr) return stated.number;
  if (!weights) {
    if (!model.pretrained) return stated.number;
    values.defer(kDropout, "the weights'");
    values.identify_as(kDropout, to_line(stated));
    return stated.number;
  }
  if (weights->sizes.dropouts.empty()) return stated.number;
  const auto [lowest, highest] = std::ranges::minmax(weights->sizes.dropouts);
  if (earlier && earlier->dropout == stated.number && (lowest != highest || highest != stated.number)) {
    values.note(fmt::format("{} stays {}, {}", kDropout, to_line(stated), kAsItBegan));
    return values.derive(kDropout, stated, kAsItBegan).number;
  }
  if (lowest == highest) return values.derive(kDropout, Node::of_real(highest), weights->source).number;
  values.defer(kDropout, fmt::format("from {} to {}, as in {}", lowest, highest, weights->source));
  return highest;
}

void read_transformer(Values& values, const Catalog& catalog, const std::optional<Weights>& weights,
                      Model& model) {
  if (weights) {
    adopt(values, catalog, *weights, model);
  } else {
    read_sizes(values, model);
  }
  check_widths(values, model);
  model.pre_layer_norm = read_pre_layer_norm(values, model, weights);
}

/// Were these merely without effect, the user would believe that another network trains.
void refuse_transformer_keys(Values& values, const Model& model) {
  const auto refuse_given = [&](std::string_view path) {
    if (values.given(path) == nullptr) return;
    values.refuse(
        path, fmt::format("but {} is no transformer, and its name fixes its shape. Remove it.", model.name));
  };
  for (const Size& size : kSizes) refuse_given(size.path);
  refuse_given(kPreLayerNorm);
  if (const Node* dropout = values.given(kDropout); dropout != nullptr && dropout->number != 0) {
    values.refuse(kDropout, fmt::format("but {} has no dropout. Remove it.", model.name));
  }
}

}  // namespace

void check_saved_value(Values& values, std::string_view path, const Node& value) {
  if (const Rule& rule = find_key(path)->rule; !coerce(rule, value)) {
    values.refuse(path, fmt::format("but it must be {}. Use other weights.", describe(rule)));
  }
}

Model read_model(Values& values, const Catalog& catalog, const std::optional<Weights>& weights,
                 const std::optional<EarlierRun>& earlier) {
  Model model;
  select_recipe(values, catalog, model);
  if (const Node& pretrained = values.take("model.pretrained"); pretrained.is(Node::Kind::kText)) {
    model.pretrained = pretrained.text;
  }
  if (model.task != kClassifyTask) {
    read_transformer(values, catalog, weights, model);
    model.dropout = read_dropout(values, model, weights, earlier);
  } else if (values.has_recipe()) {
    refuse_transformer_keys(values, model);
  }
  model.freeze = values.take_texts("model.freeze");
  return model;
}

}  // namespace dstrain::config
