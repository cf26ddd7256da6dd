#pragma once

#include <vector>

#include "kernels/images.h"
#include "models/model.h"

namespace dstrain::models::resnet {

/// Each stage after the first halves the side. By default, ResNet-50.
struct Architecture {
  /// A bottleneck block has this many times fewer channels inside.
  static constexpr std::int64_t kReduction = 4;

  /// ImageNet's networks begin with 7 x 7 filters and max-pooling, which quarter the side, and have
  /// Transformers' tensor names. CIFAR's begin with 3 x 3 filters, and have torchvision's.
  bool is_for_imagenet = true;
  std::int64_t stem_channels = 64;
  std::vector<std::int64_t> channels{256, 512, 1024, 2048};  ///< Of each stage.
  std::vector<std::int64_t> depths{3, 4, 6, 3};              ///< Each stage's blocks.
  bool has_bottlenecks = true;
  /// Whether a bottleneck strides in its first convolution, as in the paper, or in its second ("v1.5").
  bool strides_first = false;
  bool first_stage_strides = false;
  /// Whether a shortcut between stages is a 1 x 1 convolution (the paper's option B), or else takes every
  /// other pixel and pads the channels with zeros (option A).
  bool projects = true;
};

Model build(const Architecture& architecture, const kernels::ImageTransform& input, std::int64_t classes);

}  // namespace dstrain::models::resnet
