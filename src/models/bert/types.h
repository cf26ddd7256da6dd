#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

/// The family's members, and what each calls the same thing in its config.json and among its tensors.
namespace dstrain::models::bert {

struct ConfigKeys {
  const char* layers = "num_hidden_layers";
  const char* hidden = "hidden_size";
  const char* heads = "num_attention_heads";
  const char* ffn = "intermediate_size";
  const char* activation = "hidden_act";
  const char* dropout = "hidden_dropout_prob";
  const char* attention_dropout = "attention_probs_dropout_prob";
};

/// The modules of a layer.
struct LayerNames {
  const char* layers = "encoder.layer";
  const char* attention = "attention.self";
  std::array<const char*, 3> qkv = {"query", "key", "value"};
  const char* attention_output = "attention.output.dense";
  const char* attention_norm = "attention.output.LayerNorm";
  const char* up = "intermediate.dense";
  const char* down = "output.dense";
  const char* mlp_norm = "output.LayerNorm";
};

/// The modules of the masked-language head.
struct MaskedLmNames {
  const char* head = "cls.predictions";  ///< It holds the output's bias.
  const char* dense = "cls.predictions.transform.dense";
  const char* norm = "cls.predictions.transform.LayerNorm";
  const char* output = "cls.predictions.decoder";
};

struct Type {
  enum class Kind : std::uint8_t { kBert, kMegatronBert, kRoberta, kDistilBert };

  Kind kind = Kind::kBert;
  std::string_view name = "bert";     ///< Its "model_type".
  const char* architecture = "Bert";  ///< How the names of its classes in Transformers begin.
  const char* prefix = "bert";        ///< Of every tensor outside the head.
  const char* tokenizer_class = "BertTokenizer";
  ConfigKeys keys;
  LayerNames layer;
  MaskedLmNames masked_lm;
};

inline constexpr Type kBert;
inline constexpr Type kMegatronBert{.kind = Type::Kind::kMegatronBert,
                                    .name = "megatron-bert",
                                    .architecture = "MegatronBert",
                                    .layer = {.attention_norm = "attention.ln", .mlp_norm = "ln"}};
inline constexpr Type kRoberta{
    .kind = Type::Kind::kRoberta,
    .name = "roberta",
    .architecture = "Roberta",
    .prefix = "roberta",
    .tokenizer_class = "RobertaTokenizer",
    .masked_lm = {"lm_head", "lm_head.dense", "lm_head.layer_norm", "lm_head.decoder"}};
inline constexpr Type kDistilBert{
    .kind = Type::Kind::kDistilBert,
    .name = "distilbert",
    .architecture = "DistilBert",
    .prefix = "distilbert",
    .keys = {"n_layers", "dim", "n_heads", "hidden_dim", "activation", "dropout", "attention_dropout"},
    .layer = {"transformer.layer",
              "attention",
              {"q_lin", "k_lin", "v_lin"},
              "attention.out_lin",
              "sa_layer_norm",
              "ffn.lin1",
              "ffn.lin2",
              "output_layer_norm"},
    .masked_lm = {"vocab_projector", "vocab_transform", "vocab_layer_norm", "vocab_projector"}};

/// Null if there is none of this name.
inline const Type* type_named(std::string_view name) {
  constexpr std::array kAll = {&kBert, &kMegatronBert, &kRoberta, &kDistilBert};
  const auto* found = std::ranges::find(kAll, name, &Type::name);
  return found == kAll.end() ? nullptr : *found;
}

}  // namespace dstrain::models::bert
