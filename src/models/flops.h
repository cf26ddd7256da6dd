#pragma once

#include <vector>

#include "models/model.h"

/// Model FLOPs: two for each multiply-add of the products that training needs. Recomputation, padding and
/// element-wise work do not count, so the number is the same however a step is carried out.
namespace dstrain::models {

// For a family's `build`. Each lists products of the block that was added last.
/// Every matrix and filter in it is applied `times` for each token or label.
void list_products(Model& model, const params::Param& param, Product::Per per, double times = 1);
void list_products(Model& model, const params::ParamSet& set, Product::Per per, double times = 1);
/// Scores, and the sum of values that they weigh. A causal mask saves nothing, as is the convention.
void list_attention(Model& model, std::int64_t width);

/// What the FLOPs of a batch grow with.
struct Extent {
  double tokens = 0;
  double labels = 0;
  double pairs_of_tokens = 0;
};

struct Flops {
  double forward = 0;
  double backward = 0;
};

/// For each block. Backward stops at the first block that trains, and leaves out frozen weights' gradients.
std::vector<Flops> count_flops(const Model& model, const Extent& batch);

}  // namespace dstrain::models
