#pragma once

#include "models/llama/experts.h"
#include "models/llama/keys.h"
#include "models/model.h"
#include "nn/rope.h"

namespace dstrain::models::llama {

struct Options : Keys {
  std::int64_t vocabulary = 0;
  nn::Rope rope;
  bool has_qkv_bias = false;
  bool has_output_bias = false;  ///< Of attention.
  bool has_mlp_bias = false;
  bool has_head_norms = false;
  std::vector<bool> is_windowed;  ///< For each layer: whether `sliding_window` applies.
  std::int32_t padding_id = -1;   ///< The token whose embedding no lookup trains.
  Experts experts;
  std::int64_t classes = 0;  ///< 0 for a model that predicts tokens.
};

Model build(const Options& options);

}  // namespace dstrain::models::llama
