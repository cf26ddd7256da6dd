// The Llama family's presets and recipes.

#include "models/family.h"

#include "base/error.h"
#include "models/llama/config_json.h"
#include "models/llama/types.h"

namespace dstrain::models::llama {
namespace {

std::optional<Identity> identify(const HubConfig& hub, std::span<const std::string> tensors) {
  if (find_type(hub.text("model_type", "")) == nullptr) return std::nullopt;
  return Identity{"llama", head_of_decoder(hub, tensors)};
}

config::Weights::Keys read_weights(const HubConfig& hub) {
  const Options options = options_in(hub);
  config::Weights::Keys keys = keys_of_weights(options);
  keys.merge(keys_of_experts(options, options.experts));
  return keys;
}

Model build_from(const config::Model& config, const ModelInputs& inputs) {
  const auto& keys = config.options.as<Keys>();
  Options options = inputs.pretrained ? options_in(*inputs.pretrained) : options_from(keys);
  options.dropout = keys.dropout;
  options.experts.moe = config.moe;
  options.vocabulary = std::max(keys.vocab_size, inputs.embedding_rows());
  if (keys.vocab_size > 0 && keys.vocab_size < options.vocabulary) {
    throw InputError(
        "model.vocab_size is {}, and the tokenizer has {} tokens. Set it to 0, or to that many or more",
        keys.vocab_size, options.vocabulary);
  }
  if (config.head == heads::kTextClass) {
    options.classes = inputs.class_count();
    // As Transformers will take it from the saved config.json.
    if (const auto pad = inputs.token_ids.find("pad_token_id"); pad != inputs.token_ids.end())
      options.padding_id = static_cast<std::int32_t>(std::get<std::int64_t>(pad->second));
  }
  Model model = build(options);
  model.hub_config = config_json_of(options, inputs);
  return model;
}

std::int64_t usual_vocabulary(const config::Model& config) {
  constexpr std::int64_t kOfSmolLm2 = 49'152;
  const std::int64_t stated = config.options.as<Keys>().vocab_size;
  return stated > 0 ? stated : kOfSmolLm2;
}

/// For fine-tuning. It names no data, since that is what a user brings.
constexpr const char* kCommonRecipe = R"({
  "model": {"dropout": 0},
  "data": {"max_length": 2048},
  "train": {"epochs": 2, "eval_batch_size": 4},
  "train_batch_size": 32,
  "optimizer": {"type": "AdamW", "params": {"lr": 2e-5, "weight_decay": 0}},
  "scheduler": {"type": "WarmupDecayLR",
                "params": {"warmup_type": "linear", "warmup_num_steps": "auto", "total_num_steps": "auto"}}
})";

constexpr const char* kTinyRecipe = R"({
  "model": {"pretrained": false, "layers": 2, "hidden": 128, "heads": 4, "kv_heads": 2, "ffn": 352,
            "max_positions": 1024, "tie_embeddings": true},
  "data": {"train": "data/wikitext-2/wiki.train.tokens", "eval": "data/wikitext-2/wiki.valid.tokens",
           "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_length": 128},
  "train": {"epochs": 1},
  "train_batch_size": 24,
  "optimizer": {"params": {"lr": 2e-3, "betas": [0.9, 0.95], "weight_decay": 0.1}}
})";

struct Published {
  const char* name;
  const char* weights;
  const char* shape;  ///< Its keys under `model`.
};

constexpr std::array kPublished = {
    Published{"smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct",
              R"("layers": 30, "hidden": 576, "heads": 9, "kv_heads": 3, "ffn": 1536, "max_positions": 8192,
                 "vocab_size": 49152, "rope_theta": 1e5, "norm_eps": 1e-5, "tie_embeddings": true)"},
    Published{"qwen3-0.6b", "Qwen/Qwen3-0.6B",
              R"("type": "qwen3", "layers": 28, "hidden": 1024, "heads": 16, "kv_heads": 8, "head_dim": 128,
                 "ffn": 3072, "max_positions": 40960, "vocab_size": 151936, "rope_theta": 1e6,
                 "tie_embeddings": true)"},
    Published{"qwen3-8b", "Qwen/Qwen3-8B",
              R"("type": "qwen3", "layers": 36, "hidden": 4096, "heads": 32, "kv_heads": 8, "head_dim": 128,
                 "ffn": 12288, "max_positions": 40960, "vocab_size": 151936, "rope_theta": 1e6)"},
    Published{
        "llama3-8b", "meta-llama/Meta-Llama-3-8B-Instruct",
        R"("layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336, "max_positions": 8192,
                 "vocab_size": 128256, "rope_theta": 5e5, "norm_eps": 1e-5)"},
    Published{"mixtral-8x7b", "mistralai/Mixtral-8x7B-Instruct-v0.1",
              R"("type": "mixtral", "layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336,
                 "max_positions": 32768, "vocab_size": 32000, "rope_theta": 1e6, "norm_eps": 1e-5,
                 "moe": {"num_experts": 8, "k": 2})"},
};

config::Preset preset_of(const Published& model) {
  const std::string own =
      fmt::format(R"({{"model": {{"pretrained": "{0}", {1}}}, "data": {{"tokenizer": "{0}"}}}})",
                  model.weights, model.shape);
  return {model.name, fmt::format("a decoder of the Llama family, from {}", model.weights),
          decoder_recipes({kCommonRecipe, own})};
}

}  // namespace

extern Family family() {
  std::vector<config::Preset> presets = {
      {"llama", "any Llama, Mistral, Mixtral or Qwen, with the sizes of model.pretrained",
       decoder_recipes({kCommonRecipe})},
      {"llama-tiny", "2 layers of width 128, from random weights",
       decoder_recipes({kCommonRecipe, kTinyRecipe})}};
  std::ranges::transform(kPublished, std::back_inserter(presets), preset_of);
  return {.schema = {presets, declare_keys, read_keys},
          .read_weights = read_weights,
          .build = build_from,
          .identify = identify,
          .layout_keys = "model.layers and model.type",
          .usual_vocabulary = usual_vocabulary,
          .takes_unseen_weights = true,
          .read_classes = read_text_classes,
          .is_decoder = true};
}

}  // namespace dstrain::models::llama
