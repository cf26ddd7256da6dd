// GPT-2 (Radford et al., 2019), with the MLP of some layers optionally replaced by a mixture of experts.
//
// Tensors have the names and the layout of Transformers' GPT2LMHeadModel, whose matrices are [in, out].

#include "models/gpt/model.h"

#include <fmt/format.h>

#include <cmath>

#include "nn/attention.h"
#include "nn/heads.h"
#include "nn/moe.h"

namespace dstrain::models::gpt {
namespace {

using nn::Scope;
using nn::Value;
using ops::PackedBatch;

constexpr const char* kTokenEmbedding = "transformer.wte.weight";

/// A layer that writes to the residual stream. It starts smaller, so that the stream's variance does not grow
/// with depth.
nn::Linear output_projection(const Scope& scope, const Options& o, std::int64_t in) {
  const float deviation = nn::kInitialDeviation / std::sqrt(2 * static_cast<float>(o.layers));
  return {scope / "c_proj", in, o.hidden, {.deviation = deviation, .transposed = true}};
}

/// What follows a layer's second norm, with its residual connection.
std::function<Value(const nn::Normed&)> feed_forward(const Scope& scope, const Options& o, bool has_experts) {
  const nn::Dropout dropout(scope, o.dropout);
  const auto make_mlp = [&](const Scope& mlp) {
    return nn::Mlp{
        {mlp / "c_fc", o.hidden, o.ffn, {.transposed = true}}, output_projection(mlp, o, o.ffn), o.gelu};
  };
  if (has_experts) {
    const nn::Moe moe(scope, o.hidden, o.moe, o.has_new_experts, make_mlp);
    return [=](const nn::Normed& x) { return (x.input + dropout(moe(x.out))).compute(); };
  }
  // Later layers' dropout masks are then the same with and without experts here.
  scope.network().site_count += ops::Gate::kSites;
  return [=, mlp = make_mlp(scope)](const nn::Normed& x) { return mlp.add_to(x.input, x.out, dropout); };
}

nn::Forward embeddings(const Scope& scope, const Options& o) {
  const nn::Embedding embedding({{scope, o.vocabulary, PackedBatch::kTokens},
                                 {scope.named("transformer.wpe"), o.max_positions, PackedBatch::kPositions}},
                                o.hidden);
  const nn::Dropout dropout(scope, o.embedding_dropout);
  return [=](const Value& x) { return dropout(embedding(x)).compute(); };
}

nn::Forward layer(const Scope& scope, const Options& o, bool has_experts) {
  const nn::Norm attention_norm(scope / "ln_1", o.hidden, o.norm_eps);
  const nn::Attention attention{.qkv = {scope / "attn.c_attn", o.hidden, 3 * o.hidden, {.transposed = true}},
                                .out = output_projection(scope / "attn", o, o.hidden),
                                .heads = o.heads,
                                .causal = true,
                                .dropout = {scope, o.attention_dropout}};
  const nn::Dropout attention_dropout(scope, o.dropout);
  const nn::Norm mlp_norm(scope / "ln_2", o.hidden, o.norm_eps);
  const auto mlp = feed_forward(scope / "mlp", o, has_experts);

  return [=](const Value& x) {
    const nn::Normed first = attention_norm(x);
    return mlp(mlp_norm(first.input + attention_dropout(attention(first.out))));
  };
}

nn::Forward head(const Scope& scope, const Options& o) {
  const nn::Norm norm(scope.named("transformer.ln_f"), o.hidden, o.norm_eps);
  const auto transform = [=](const Value& x) { return norm(x).out; };
  if (o.classes > 0) return nn::text_class_head(scope, o.hidden, o.classes, transform, {.has_bias = false});
  return nn::token_head(scope, nn::HeadRows::kAll, transform, nn::Linear(scope.tie(kTokenEmbedding)));
}

}  // namespace

Model build(const Options& options) {
  Model model;
  model.base_prefix = "transformer";
  model.tied_names = {{kTokenEmbedding, "lm_head.weight"}};
  model.add_block("transformer.wte", embeddings, options);
  for (std::int64_t index = 0; index < options.layers; ++index)
    model.add_block(fmt::format("transformer.h.{}", index), layer, options, options.has_experts(index));
  model.add_block(options.classes > 0 ? "score" : "lm_head", head, options);
  return model;
}

}  // namespace dstrain::models::gpt
