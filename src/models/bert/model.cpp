// BERT (Devlin, Chang, Lee and Toutanova, 2019) and its relatives, each with the heads that Transformers
// gives it.
//
// With `pre_layer_norm` each sublayer normalises its input instead of its output, the embeddings have no
// norm, and the encoder ends with one. Transformers calls that model Megatron-BERT. RoBERTa (Liu et al.,
// 2019) has one token type, and numbers its positions from 2. DistilBERT (Sanh et al., 2019) has no token
// types, and no dropout after attention.

#include "models/bert/model.h"

#include <fmt/format.h>

#include "nn/attention.h"
#include "nn/heads.h"

namespace dstrain::models::bert {
namespace {

using nn::Scope;
using nn::Value;
using ops::PackedBatch;

std::string token_embedding(const Options& o) {
  return fmt::format("{}.embeddings.word_embeddings.weight", o.type.prefix);
}

/// The sum of a token's embeddings. Where there is only one token type, its row is a bias.
std::function<nn::Sum(const Value&)> embedding_sum(const Scope& scope, const Options& o) {
  const Scope types = scope / "token_type_embeddings";
  std::vector<nn::Embedding::Table> tables = {{scope / "word_embeddings", o.vocabulary, PackedBatch::kTokens},
                                              {.scope = scope / "position_embeddings",
                                               .rows = o.first_position + o.max_positions,
                                               .ids = PackedBatch::kPositions,
                                               .first_row = o.first_position}};
  if (o.token_types > 1) tables.push_back({types, o.token_types, PackedBatch::kTypes});
  nn::Embedding embedding(tables, o.hidden);
  if (o.token_types != 1) return embedding;
  params::Param* only_type = types.add({{"weight",
                                         {1, o.hidden},
                                         {.deviation = nn::kInitialDeviation},
                                         params::TensorSpec::Role::kEmbedding}});
  return [=](const Value& x) { return nn::Sum{embedding(x).x, only_type}; };
}

nn::Forward embeddings(const Scope& scope, const Options& o) {
  const auto embedding = embedding_sum(scope, o);
  const nn::Dropout dropout(scope, o.dropout);
  if (o.pre_layer_norm) return [=](const Value& x) { return dropout(embedding(x)).compute(); };
  const nn::Norm norm(scope / "LayerNorm", o.hidden, o.norm_eps);
  return [=](const Value& x) { return norm(embedding(x), /*then=*/&dropout).out; };
}

nn::Forward layer(const Scope& scope, const Options& o) {
  const LayerNames& names = o.type.layer;
  const auto& [query, key, value] = names.qkv;
  const nn::Attention attention{
      .qkv = {scope / names.attention, o.hidden, {{query, o.hidden}, {key, o.hidden}, {value, o.hidden}}},
      .out = {scope / names.attention_output, o.hidden, o.hidden},
      .heads = o.heads,
      .causal = false,
      .dropout = {scope, o.attention_dropout}};
  const nn::Dropout attention_dropout(scope, o.is(kDistilBert) ? 0 : o.dropout);
  const nn::Norm attention_norm(scope / names.attention_norm, o.hidden, o.norm_eps);
  const nn::Mlp mlp{{scope / names.up, o.hidden, o.ffn}, {scope / names.down, o.ffn, o.hidden}, o.gelu};
  const nn::Dropout mlp_dropout(scope, o.dropout);
  const nn::Norm mlp_norm(scope / names.mlp_norm, o.hidden, o.norm_eps);

  if (o.pre_layer_norm) {
    return [=](const Value& x) {
      const nn::Normed first = attention_norm(x);
      const nn::Normed second = mlp_norm(first.input + attention_dropout(attention(first.out)));
      return (second.input + mlp_dropout(mlp(second.out))).compute();
    };
  }
  return [=](const Value& x) {
    const nn::Branch first = attention(x);
    const nn::Branch second = mlp(attention_norm(first.input + attention_dropout(first)).out);
    return mlp_norm(second.input + mlp_dropout(second)).out;
  };
}

/// What ends the encoder. It runs in the head's block.
nn::Forward final_norm(const Scope& scope, const Options& o) {
  if (!o.pre_layer_norm) return std::identity();
  const nn::Norm norm(scope.named("bert.encoder.ln"), o.hidden, o.norm_eps);
  return [=](const Value& x) { return norm(x).out; };
}

/// A head on every row of the encoder's output.
nn::Forward head_on_rows(const Scope& scope, const Options& o) {
  const nn::Forward encoded = final_norm(scope, o);
  const nn::Dropout dropout(scope, o.head_dropout);
  const nn::Forward head = o.head == Head::kSpan ? nn::span_head(scope, o.hidden)
                                                 : nn::token_class_head(scope, o.hidden, o.classes);
  return [=](const Value& x) { return head(dropout({encoded(x)}).compute()); };
}

nn::Forward masked_lm_head(const Scope& scope, const Options& o) {
  const nn::Forward encoded = final_norm(scope, o);
  const nn::Linear dense(scope.named(o.type.masked_lm.dense), o.hidden, o.hidden);
  const nn::Norm norm(scope.named(o.type.masked_lm.norm), o.hidden, o.norm_eps);
  const nn::Linear output(scope.tie(token_embedding(o)), scope.add({{"bias", {o.vocabulary}}}));
  const auto transform = [=, form = o.is(kRoberta) ? kernels::Gelu::kExact : o.gelu](const Value& x) {
    return norm(nn::gelu(dense(encoded(x)), form)).out;
  };
  return nn::token_head(scope, nn::HeadRows::kLabelled, transform, output);
}

/// The layer between the first token's row and the classifier. Only BERT's is among the pretrained weights.
Scope pooler_scope(const Scope& scope, const Options& o) {
  if (o.is(kRoberta)) return scope / "dense";
  if (o.is(kDistilBert)) return scope.named("pre_classifier");
  return scope.named("bert.pooler.dense").as_new(o.may_lack_pooler);
}

nn::Forward classifier_head(const Scope& scope, const Options& o) {
  const nn::Forward encoded = final_norm(scope, o);
  const nn::Dropout first_dropout(scope, o.is(kRoberta) ? o.head_dropout : 0);
  const nn::Linear dense(pooler_scope(scope, o), o.hidden, o.hidden);
  const nn::Activation activation(scope, o.is(kDistilBert) ? nn::Activation::kRelu : nn::Activation::kTanh);
  const nn::Dropout dropout(scope, o.head_dropout);
  const auto transform = [=](const Value& x) {
    return dropout({activation(dense(first_dropout({encoded(x)}).compute()))}).compute();
  };
  return nn::text_class_head(o.is(kRoberta) ? scope / "out_proj" : scope, o.hidden, o.classes, transform);
}

}  // namespace

Model build(const Options& options) {
  const Type& type = options.type;
  Model model;
  model.base_prefix = type.prefix;
  if (options.ties_embeddings) {
    const std::string output = type.masked_lm.output;
    model.tied_names = {{token_embedding(options), output + ".weight"}};
    if (output != type.masked_lm.head)
      model.tied_names[fmt::format("{}.bias", type.masked_lm.head)] = output + ".bias";
  }
  model.add_block(fmt::format("{}.embeddings", type.prefix), embeddings, options);
  for (std::int64_t index = 0; index < options.layers; ++index)
    model.add_block(fmt::format("{}.{}.{}", type.prefix, type.layer.layers, index), layer, options);
  switch (options.head) {
    case Head::kSpan:
      model.add_block("qa_outputs", head_on_rows, options);
      break;
    case Head::kMaskedLm:
      model.add_block(type.masked_lm.head, masked_lm_head, options);
      break;
    case Head::kTextClass:
      model.add_block("classifier", classifier_head, options);
      break;
    case Head::kTokenClass:
      model.add_block("classifier", head_on_rows, options);
      break;
  }
  return model;
}

}  // namespace dstrain::models::bert
