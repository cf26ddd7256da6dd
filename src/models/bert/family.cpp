// The BERT family's presets and recipes.

#include "models/family.h"

#include "models/bert/config_json.h"

namespace dstrain::models::bert {
namespace {

/// BertForPreTraining's head includes that of BertForMaskedLM. An adapter of PEFT's has only its tensors to
/// show a new head.
const char* head_of(const HubConfig& hub, const Type& type, std::span<const std::string> tensors) {
  const std::string architecture = hub.architecture();
  if (has_module(tensors, "qa_outputs")) return heads::kSpan;
  if (architecture.ends_with(kForTokenClasses)) return heads::kTokenClass;
  if (architecture.ends_with(kForTextClasses) || has_module(tensors, "classifier")) return heads::kTextClass;
  return architecture.ends_with("ForMaskedLM") || has_module(tensors, type.masked_lm.head)
             ? heads::kMaskedToken
             : heads::kSpan;
}

std::optional<Identity> identify(const HubConfig& hub, std::span<const std::string> tensors) {
  const Type* type = type_named(hub.text("model_type", "bert"));
  // The oldest of BERT's files have no type, and neither have timm's.
  if (type == nullptr || hub.find("pretrained_cfg")) return std::nullopt;
  return Identity{"bert", head_of(hub, *type, tensors)};
}

void read(config::Values& values, const config::ModelContext& context, config::Model& model) {
  read_transformer(values, context, {}, model);
}

Model build_from(const config::Model& config, const ModelInputs& inputs) {
  const Options options = options_of(config, inputs);
  Model model = build(options);
  model.hub_config = hub_config_of(options, inputs);
  return model;
}

/// The fine-tuning recipe of the paper, at the batch size of DeepSpeed's example.
constexpr const char* kSquadRecipe = R"({
  "model": {"dropout": 0.1},
  "data": {"train": "data/squad/train-v1.1.json", "eval": "data/squad/dev-v1.1.json",
           "tokenizer": "google-bert/bert-base-uncased",
           "max_length": 384, "doc_stride": 128, "max_query_length": 64, "max_answer_length": 30},
  "train": {"epochs": 2},
  "train_batch_size": 24,
  "optimizer": {"type": "AdamW", "params": {"lr": 3e-5, "weight_decay": 0.01}},
  "scheduler": {"type": "WarmupDecayLR",
                "params": {"warmup_type": "linear", "warmup_num_steps": "auto", "total_num_steps": "auto"}}
})";

/// The paper's first phase of pretraining, at length 128. It names no weights, since pretraining afresh and
/// going on from the hub's are both common.
constexpr const char* kMlmRecipe = R"({
  "model": {"dropout": 0.1, "pretrained": null},
  "data": {"train": "data/wikitext-103/wiki.train.tokens", "eval": "data/wikitext-103/wiki.valid.tokens",
           "tokenizer": "google-bert/bert-base-uncased", "max_length": 128, "mask_probability": 0.15},
  "train": {"epochs": 40},
  "train_batch_size": 256,
  "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "eps": 1e-6, "weight_decay": 0.01}},
  "scheduler": {"type": "WarmupDecayLR",
                "params": {"warmup_type": "linear", "warmup_num_steps": "auto", "total_num_steps": "auto"}}
})";

/// `sizes` is config text. `class_rate` is the learning rate of the tasks that classify, which set the rest
/// of their recipes themselves.
std::vector<config::Recipe> recipes_of(const std::string& sizes, double class_rate) {
  const std::vector<std::string> classes = {
      kSquadRecipe, sizes, fmt::format(R"({{"optimizer": {{"params": {{"lr": {}}}}}}})", class_rate)};
  return {{heads::kSpan, {kSquadRecipe, sizes}},
          {heads::kMaskedToken, {sizes, kMlmRecipe}},
          {heads::kTextClass, classes},
          {heads::kTokenClass, classes}};
}

config::Preset preset(const std::string& name, int layers, int hidden, int heads, const std::string& weights,
                      double class_rate) {
  const std::string sizes = fmt::format(
      R"({{"model": {{"layers": {}, "hidden": {}, "heads": {}, "ffn": {}, "max_positions": 512,
                      "pre_layer_norm": false, "pretrained": {}}}}})",
      layers, hidden, heads, 4 * hidden, weights.empty() ? "false" : '"' + weights + '"');
  return {name,
          fmt::format("{} layers of width {}, from {}", layers, hidden,
                      weights.empty() ? "random weights" : weights + "; for mlm, model.pretrained must say"),
          recipes_of(sizes, class_rate)};
}

}  // namespace

extern Family family() {
  const std::string large = "google-bert/bert-large-uncased";
  const std::string base = "google-bert/bert-base-uncased";
  const std::vector<config::Preset> presets = {
      preset("bert-large", 24, 1024, 16, large, 2e-5),
      preset("bert-base", 12, 768, 12, base, 5e-5),
      preset("bert-tiny", 2, 128, 2, "", 5e-4),
      {"bert", "any BERT, RoBERTa or DistilBERT, with the sizes of model.pretrained",
       recipes_of("{}", 5e-5)}};
  return {.schema = {presets, declare_transformer_keys, read},
          .read_weights = read_weights,
          .build = build_from,
          .identify = identify,
          .keys_without_tensors = {"model.heads"},
          .layout_keys = "model.layers and model.pre_layer_norm",
          .usual_vocabulary = [](const config::Model& /*config*/) -> std::int64_t { return 30'522; },
          .optional_weights = {{"bert-large", large}, {"bert-base", base}},
          .read_classes = read_text_classes};
}

}  // namespace dstrain::models::bert
