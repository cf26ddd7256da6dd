#include "models/flops.h"

#include <algorithm>

namespace dstrain::models {
namespace {

using Per = Product::Per;

double count_of(Per per, const Extent& batch) {
  if (per == Per::kToken) return batch.tokens;
  return per == Per::kLabel ? batch.labels : batch.pairs_of_tokens;
}

std::size_t first_training_block(const Model& model) {
  const auto trains = [](const params::Block& block) {
    return std::ranges::any_of(block.params, &params::ParamSet::trains);
  };
  return std::ranges::find_if(model.blocks, trains) - model.blocks.begin();
}

}  // namespace

void list_products(Model& model, const params::Param& param, Per per, double times) {
  for (const params::TensorSpec& tensor : param.tensors) {
    if (tensor.shape.size() < 2) continue;
    model.products.push_back(
        {model.blocks.size() - 1, per, times * static_cast<double>(tensor.count()), &tensor});
  }
}

void list_products(Model& model, const params::ParamSet& set, Per per, double times) {
  for (const params::Param& param : set.params) list_products(model, param, per, times);
}

void list_attention(Model& model, std::int64_t width) {
  model.products.push_back({model.blocks.size() - 1, Per::kPairOfTokens, 2 * static_cast<double>(width)});
}

std::vector<Flops> count_flops(const Model& model, const Extent& batch) {
  const std::size_t first = first_training_block(model);
  std::vector<Flops> blocks(model.blocks.size());
  for (const Product& product : model.products) {
    const double flops = 2 * product.multiply_adds * count_of(product.per, batch);
    Flops& block = blocks[product.block];
    block.forward += flops;
    if (product.block < first) continue;
    // The gradient of each factor costs as much again. The first block's input is data, and has none.
    if (product.block > 0) block.backward += flops;
    if (product.weight == nullptr || !product.weight->frozen) block.backward += flops;
  }
  return blocks;
}

}  // namespace dstrain::models
