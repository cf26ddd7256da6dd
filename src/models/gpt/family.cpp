// GPT's recipes, and how its options are read from and written to a config.json.

#include "models/family.h"
#include "base/error.h"
#include "models/gpt/model.h"
#include "models/moe_options.h"

namespace dstrain::models::gpt {
namespace {

/// Transformers has no class for it, and must not mistake it for a dense model that lacks some weights.
constexpr const char* kMoeType = "dstrain-moe-gpt";

std::optional<Identity> identify(const HubConfig& hub, std::span<const std::string> tensors) {
  const std::string type = hub.text("model_type", "");
  if (type != "gpt2" && type != kMoeType) return std::nullopt;
  return Identity{"gpt", head_of_decoder(hub, tensors)};
}

/// Of the residual stream, of the embeddings and of attention.
std::vector<double> dropouts_of(const HubConfig& hub) {
  return {hub.fraction("resid_pdrop", 0.1), hub.fraction("embd_pdrop", 0.1), hub.fraction("attn_pdrop", 0.1)};
}

config::Weights::Keys read_weights(const HubConfig& hub) {
  const bool has_experts = hub.text("model_type", "gpt2") == kMoeType;
  if (!has_experts) hub.require("model_type", "gpt2");
  gelu_of(hub, "activation_function", "gelu_new");
  hub.require("scale_attn_weights", true);
  hub.require("scale_attn_by_inverse_layer_idx", false);
  hub.require("add_cross_attention", false);
  hub.require("tie_word_embeddings", true);
  const std::int64_t hidden = hub.size("n_embd");
  config::Weights::Keys keys = keys_of({.layers = hub.size("n_layer"),
                                        .hidden = hidden,
                                        .heads = hub.size("n_head"),
                                        .ffn = hub.size("n_inner", 4 * hidden),
                                        .max_positions = hub.size("n_positions")},
                                       dropouts_of(hub));
  if (!has_experts) return keys;
  keys.merge(keys_of(config::Moe{.num_experts = hub.size("num_experts"),
                                 .k = hub.size("moe_k"),
                                 .every = hub.size("moe_every"),
                                 .eval_capacity_factor = hub.number("moe_eval_capacity_factor", 1),
                                 .min_capacity = hub.size("moe_min_capacity", 0),
                                 .drop_tokens = hub.flag("moe_drop_tokens", true),
                                 .use_residual = hub.flag("moe_use_residual", false)}));
  return keys;
}

void declare(config::KeyTable& keys) {
  declare_transformer_keys(keys);
  declare_moe_keys(keys);
}

void read(config::Values& values, const config::ModelContext& context, config::Model& model) {
  read_transformer(values, context, {.is_always_pre_norm = true, .ffn_ratio = 4, .may_have_experts = true},
                   model);
}

Options options_of(const config::Model& config, const ModelInputs& inputs) {
  Options gpt{config.options.as<TransformerOptions>(), inputs.embedding_rows(), config.moe};
  if (config.head == heads::kTextClass) gpt.classes = inputs.class_count();
  if (!inputs.pretrained) return gpt;
  const HubConfig& hub = *inputs.pretrained;
  gpt.norm_eps = hub.number("layer_norm_epsilon", gpt.norm_eps);
  gpt.gelu = gelu_of(hub, "activation_function", "gelu_new");
  gpt.has_new_experts = hub.text("model_type", "gpt2") != kMoeType;
  if (gpt.gelu == kernels::Gelu::kExact && gpt.moe.num_experts > 0) {
    throw InputError(R"({}: "activation_function" is the exact GELU, and experts have only "gelu_new". Set )"
                     "model.moe.num_experts to 0, or choose other weights",
                     hub.file().string());
  }
  if (gpt.keeps_dropouts) {
    const std::vector<double> rates = dropouts_of(hub);
    std::tie(gpt.dropout, gpt.embedding_dropout, gpt.attention_dropout) =
        std::tie(rates[0], rates[1], rates[2]);
  }
  return gpt;
}

HubConfig::Draft hub_config_of(const Options& gpt, const ModelInputs& inputs) {
  HubConfig::Draft draft{.architecture = "GPT2LMHeadModel",
                         .values = {{"model_type", "gpt2"},
                                    {"vocab_size", gpt.vocabulary},
                                    {"n_layer", gpt.layers},
                                    {"n_embd", gpt.hidden},
                                    {"n_head", gpt.heads},
                                    {"n_positions", gpt.max_positions},
                                    {"layer_norm_epsilon", gpt.norm_eps},
                                    {"embd_pdrop", gpt.embedding_dropout},
                                    {"attn_pdrop", gpt.attention_dropout},
                                    {"resid_pdrop", gpt.dropout}},
                         .fallbacks = {{"n_inner", gpt.ffn}, {"activation_function", "gelu_new"}}};
  const config::Moe& moe = gpt.moe;
  inputs.describe_tokenizer({"bos_token_id", "eos_token_id", "pad_token_id"},
                            moe.num_experts == 0 ? "GPT2Tokenizer" : "", draft);
  if (gpt.classes > 0) inputs.describe_decoder_classifier("GPT2", draft);
  if (moe.num_experts == 0) return draft;
  draft.architecture = fmt::format("DstrainMoeGpt{}", gpt.classes > 0 ? kForTextClasses : "");
  draft.values["model_type"] = kMoeType;
  draft.values.insert({{"num_experts", moe.num_experts},
                       {"moe_k", moe.k},
                       {"moe_every", moe.every},
                       {"moe_eval_capacity_factor", moe.eval_capacity_factor},
                       {"moe_drop_tokens", moe.drop_tokens},
                       {"moe_use_residual", moe.use_residual}});
  draft.outdated.emplace_back("moe_min_capacity");
  if (moe.min_capacity > 0) draft.values["moe_min_capacity"] = moe.min_capacity;
  return draft;
}

Model build_from(const config::Model& config, const ModelInputs& inputs) {
  const Options options = options_of(config, inputs);
  Model model = build(options);
  model.hub_config = hub_config_of(options, inputs);
  return model;
}

constexpr const char* kCommonRecipe = R"({
  "model": {"pre_layer_norm": true},
  "data": {"tokenizer": "openai-community/gpt2", "max_length": 1024},
  "train": {"eval_batch_size": 8},
  "scheduler": {"type": "WarmupDecayLR",
                "params": {"warmup_type": "linear", "warmup_num_steps": "auto", "total_num_steps": "auto"}}
})";

/// For a model that starts from pretrained weights.
constexpr const char* kFineTuningRecipe = R"({
  "model": {"dropout": 0.1},
  "data": {"train": "data/wikitext-2/wiki.train.tokens", "eval": "data/wikitext-2/wiki.valid.tokens"},
  "train": {"epochs": 3},
  "train_batch_size": 8,
  "optimizer": {"type": "AdamW", "params": {"lr": 5e-5, "weight_decay": 0.01}}
})";

/// GPT-3's optimizer (Brown et al., 2020), for one that starts from random weights.
constexpr const char* kPretrainingRecipe = R"({
  "model": {"dropout": 0, "pretrained": false},
  "data": {"train": "data/wikitext-103/wiki.train.tokens", "eval": "data/wikitext-103/wiki.valid.tokens"},
  "train": {"epochs": 4},
  "train_batch_size": 256,
  "optimizer": {"type": "AdamW", "params": {"lr": 6e-4, "betas": [0.9, 0.95], "weight_decay": 0.1}}
})";

constexpr const char* kLargeRecipe = R"({
  "model": {"max_positions": 2048}, "data": {"max_length": 2048}, "optimizer": {"params": {"lr": 2e-4}}
})";

constexpr const char* kTinyRecipe = R"({
  "data": {"train": "data/wikitext-2/wiki.train.tokens", "eval": "data/wikitext-2/wiki.valid.tokens",
           "max_length": 128},
  "train": {"epochs": 1},
  "train_batch_size": 24,
  "optimizer": {"params": {"lr": 2e-3}}
})";

struct Size {
  const char* name;
  int layers;
  int hidden;
  int heads;
  const char* adjustment = "{}";
  int experts = 0;
};

config::Preset preset_of(const Size& size) {
  const bool is_published = std::string_view(size.name).starts_with("gpt2");
  const std::string weights = fmt::format("openai-community/{}", size.name);
  std::vector<std::string> recipe = {
      kCommonRecipe, is_published ? kFineTuningRecipe : kPretrainingRecipe,
      fmt::format(R"({{"model": {{"layers": {}, "hidden": {}, "heads": {}, "max_positions": 1024}}}})",
                  size.layers, size.hidden, size.heads),
      size.adjustment};
  if (is_published) recipe.push_back(fmt::format(R"({{"model": {{"pretrained": "{}"}}}})", weights));
  if (size.experts > 0)
    recipe.push_back(fmt::format(R"({{"model": {{"moe": {{"num_experts": {}}}}}}})", size.experts));
  return {
      size.name,
      fmt::format("{} layers of width {}{}, from {}", size.layers, size.hidden,
                  size.experts > 0 ? fmt::format(", with {} experts in every other one", size.experts) : "",
                  is_published ? weights : "random weights"),
      decoder_recipes(recipe)};
}

}  // namespace

extern Family family() {
  std::vector<config::Preset> presets;
  for (const Size& size :
       {Size{"gpt2", 12, 768, 12}, Size{"gpt2-medium", 24, 1024, 16}, Size{"gpt2-large", 36, 1280, 20},
        Size{"gpt2-xl", 48, 1600, 25}, Size{"gpt-1.3b", 24, 2048, 16, kLargeRecipe},
        Size{"gpt-tiny", 2, 128, 2, kTinyRecipe}, Size{"moe-gpt", 12, 768, 12, "{}", 8},
        Size{"moe-gpt-1.3b", 24, 2048, 16, kLargeRecipe, 8},
        Size{"moe-gpt-tiny", 2, 128, 2, kTinyRecipe, 4}}) {
    presets.push_back(preset_of(size));
  }
  presets.push_back({"gpt", "any GPT-2, with the sizes of model.pretrained",
                     decoder_recipes({kCommonRecipe, kFineTuningRecipe})});
  return {.schema = {presets, declare, read},
          .read_weights = read_weights,
          .build = build_from,
          .identify = identify,
          .keys_without_tensors = {"model.heads"},
          .layout_keys = "model.layers",
          .usual_vocabulary = [](const config::Model& /*config*/) -> std::int64_t { return 50'257; },
          .read_classes = read_text_classes,
          .is_decoder = true};
}

}  // namespace dstrain::models::gpt
