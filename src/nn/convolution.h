#pragma once

#include <memory>
#include <span>

#include "kernels/images.h"
#include "nn/batch_norm.h"
#include "nn/network.h"

/// The layers of convolutional networks. Activations are dense [images, height, width, channels].
namespace dstrain::nn {

/// Square filters with no bias, padded so that only the stride changes the size.
struct Convolution {
  Convolution(const Scope& scope, std::int64_t in, std::int64_t out, std::int64_t side,
              std::int64_t step = 1);

  /// Begins a model by convolving the micro-batch's images: as `transform` makes them.
  /// `placeholder` is the first block's input. Any other use goes through `lay_out`.
  [[nodiscard]] Value on_images(const Value& placeholder, const kernels::ImageTransform& transform) const;

  params::Param* weight;  ///< [out, in, side, side]
  std::int64_t stride;
};

/// A convolution for one pass, with its filters laid out channels-last as the libraries want them.
struct Filters {
  [[nodiscard]] Value operator()(const Value& x) const;
  /// Convolves `x` with these filters and with the 1 x 1 ones of `projection`. In backward the projection
  /// adds to x's gradient at the pixels that it read, where its own gradient would be mostly zeros.
  [[nodiscard]] std::pair<Value, Value> beside(const Filters& projection, const Value& x) const;

  const Convolution* layer = nullptr;
  at::Tensor tensor;  ///< [out, side, side, in]. Undefined in a trace.
};

/// Sets the tensors of a block's `filters` in one launch, and in backward stores their gradients in one.
/// Their layers must outlive the forward pass.
void lay_out(const Value& block_input, std::span<Filters> filters);

/// Halves the side by taking every other pixel, and doubles the channels with zeros.
Value subsample(const Value& x);

/// Halves the side by taking the largest of 3 x 3 pixels. It ends a block, and so takes the network's
/// `shortcut_gradient` as a norm would.
Value max_pool(const Value& x, const std::shared_ptr<ShortcutGradient>& shortcut_gradient);

}  // namespace dstrain::nn
