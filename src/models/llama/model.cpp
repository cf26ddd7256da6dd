// The decoder of Llama (Touvron et al., 2023), which Mistral, Mixtral and Qwen vary: RMSNorm before each
// sublayer, rotary positions, grouped heads and a SwiGLU MLP or a mixture of them.
//
// Tensors have the names and the layout of Transformers' LlamaForCausalLM and its relatives.

#include "models/llama/model.h"

#include <fmt/format.h>

#include "models/llama/types.h"
#include "nn/attention.h"
#include "nn/heads.h"
#include "nn/moe.h"

namespace dstrain::models::llama {
namespace {

using nn::Scope;
using nn::Value;
using Angles = std::shared_ptr<ops::RotaryAngles>;
using Pool = std::shared_ptr<ops::BalancePool>;

constexpr const char* kTokenEmbedding = "model.embed_tokens.weight";

nn::Forward embeddings(const Scope& scope, const Options& o) {
  const nn::Embedding embedding({{scope, o.vocabulary, ops::PackedBatch::kTokens, o.padding_id}}, o.hidden);
  return [=](const Value& x) { return embedding(x).compute(); };
}

nn::RotaryAttention self_attention(const Scope& scope, const Options& o, const Angles& angles,
                                   bool is_windowed) {
  const std::int64_t queries = o.heads * o.head_dim;
  const std::int64_t keys = o.kv_heads * o.head_dim;
  const auto head_norm = [&](const char* name) {
    return o.has_head_norms ? (scope / name).add({{"weight", {o.head_dim}, {.constant = 1}}}) : nullptr;
  };
  return {.qkv = {scope,
                  o.hidden,
                  {{"q_proj", queries}, {"k_proj", keys}, {"v_proj", keys}},
                  {.has_bias = o.has_qkv_bias}},
          .out = {scope / "o_proj", queries, o.hidden, {.has_bias = o.has_output_bias}},
          .heads = o.heads,
          .kv_heads = o.kv_heads,
          .window = is_windowed ? o.sliding_window : 0,
          .dropout = {scope, o.dropout},
          .angles = angles,
          .query_norm = head_norm("q_norm"),
          .key_norm = head_norm("k_norm"),
          .eps = o.norm_eps};
}

std::function<nn::Sum(const Value&)> feed_forward(const Scope& block, const Options& o, const Pool& pool,
                                                  std::int64_t index) {
  const bool has_experts = o.experts.are_in(index);
  const bool is_mixtral = find_type(o.type)->experts == Type::Experts::kMixtral;
  const auto make_mlp = [&](const Scope& mlp) {
    const auto [gate, up, down] =
        is_mixtral ? std::array{"w1", "w3", "w2"} : std::array{"gate_proj", "up_proj", "down_proj"};
    const std::int64_t ffn = has_experts ? o.expert_ffn : o.ffn;
    return nn::GatedMlp{{mlp, o.hidden, {{gate, ffn}, {up, ffn}}, {.has_bias = o.has_mlp_bias}},
                        {mlp / down, ffn, o.hidden, {.has_bias = o.has_mlp_bias}}};
  };
  const Scope scope = block / (is_mixtral ? "block_sparse_moe" : "mlp");
  if (!has_experts) return make_mlp(scope);
  return nn::GatedMoe(scope, o.hidden, o.experts.moe, {o.experts.normalises, o.experts.jitter, pool},
                      make_mlp);
}

nn::Forward layer(const Scope& scope, const Options& o, const Angles& angles, const Pool& pool,
                  std::int64_t index) {
  const nn::Norm attention_norm = nn::Norm::rms(scope / "input_layernorm", o.hidden, o.norm_eps);
  const nn::RotaryAttention attention = self_attention(scope / "self_attn", o, angles, o.is_windowed[index]);
  const nn::Norm mlp_norm = nn::Norm::rms(scope / "post_attention_layernorm", o.hidden, o.norm_eps);
  const auto mlp = feed_forward(scope, o, pool, index);

  return [=](const Value& x) {
    const nn::Normed first = attention_norm(x);
    const nn::Normed second = mlp_norm(first.input + attention(first.out));
    return (second.input + mlp(second.out)).compute();
  };
}

nn::Forward head(const Scope& scope, const Options& o) {
  const nn::Norm norm = nn::Norm::rms(scope.named("model.norm"), o.hidden, o.norm_eps);
  const auto transform = [=](const Value& x) { return norm(x).out; };
  if (o.classes > 0) return nn::text_class_head(scope, o.hidden, o.classes, transform, {.has_bias = false});
  const params::TensorSpec own{"weight",
                               {o.vocabulary, o.hidden},
                               {.deviation = nn::kInitialDeviation},
                               params::TensorSpec::Role::kEmbedding};
  const nn::Linear output(o.ties_embeddings ? scope.tie(kTokenEmbedding) : scope.add({own}));
  return nn::chunked_token_head(scope, transform, output);
}

}  // namespace

Model build(const Options& options) {
  Model model;
  model.base_prefix = "model";
  if (options.ties_embeddings) model.tied_names = {{kTokenEmbedding, "lm_head.weight"}};
  const Angles angles = options.rope.angles(options.head_dim);
  const auto pool = std::make_shared<ops::BalancePool>();
  model.add_block("model.embed_tokens", embeddings, options);
  for (std::int64_t index = 0; index < options.layers; ++index)
    model.add_block(fmt::format("model.layers.{}", index), layer, options, angles, pool, index);
  model.add_block(options.classes > 0 ? "score" : "lm_head", head, options);
  return model;
}

}  // namespace dstrain::models::llama
