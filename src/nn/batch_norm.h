#pragma once

#include <memory>

#include "nn/network.h"

namespace dstrain::nn {

/// The gradient that reaches a block's input along an identity shortcut: `values`, where the bits of any
/// `mask` are set. The blocks of a network share one. Autograd would spend a pass on adding it to the rest of
/// that gradient, so it goes straight to the norm that ends the block before, which adds the two as it reads.
struct ShortcutGradient {
  at::Tensor values;
  at::Tensor mask;
};

/// Normalises [images, height, width, channels] by the micro-batch's own moments in training, and by the
/// running ones otherwise. Backward overwrites its input, so no other operation may keep that.
class BatchNorm {
 public:
  /// Every block that comes before one with an identity shortcut, and that block too, must end with a norm
  /// or a pooling that is given the network's `shortcut_gradient`.
  BatchNorm(const Scope& scope, std::int64_t channels,
            std::shared_ptr<ShortcutGradient> shortcut_gradient = {});

  /// ReLU(norm(x) + shortcut) in one kernel. Any `shortcut_norm` is applied to the shortcut first.
  [[nodiscard]] Value operator()(const Value& x, const Value& shortcut = {},
                                 const BatchNorm* shortcut_norm = nullptr) const;

 private:
  class Operation;

  /// The moments to normalise `x` by.
  [[nodiscard]] at::Tensor moments_of(const at::Tensor& x, const params::Pass& pass) const;

  params::Param* weight_;
  params::Param* bias_;
  params::Param* running_;   ///< fp32: the means, then the variances.
  std::int64_t first_stat_;  ///< It owns as many of `Pass::step_stats` as `running_` has values.
  std::shared_ptr<ShortcutGradient> shortcut_gradient_;
  std::vector<const params::ParamSet*> earlier_sets_;  ///< Those of the blocks before its own.
};

}  // namespace dstrain::nn
