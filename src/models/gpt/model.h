#pragma once

#include "models/model.h"
#include "models/transformer_options.h"

namespace dstrain::models::gpt {

struct Options : TransformerOptions {
  std::int64_t vocabulary = 0;
  config::Moe moe;
  std::int64_t classes = 0;  ///< 0 for a model that predicts tokens.
  double norm_eps = 1e-5;
  double embedding_dropout = dropout;
  double attention_dropout = dropout;
  kernels::Gelu gelu = kernels::Gelu::kTanh;
  bool has_new_experts = true;  ///< False if the weights have experts already, and so must have all of them.

  [[nodiscard]] bool has_experts(std::int64_t layer) const {
    return moe.num_experts > 0 && (layer + 1) % moe.every == 0;
  }
};

Model build(const Options& options);

}  // namespace dstrain::models::gpt
