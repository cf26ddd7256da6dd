// Residual networks (He, Zhang, Ren and Sun, 2016).

#include "models/resnet/model.h"

#include <fmt/format.h>

#include "nn/batch_norm.h"
#include "nn/convolution.h"
#include "nn/heads.h"

namespace dstrain::models::resnet {
namespace {

using nn::Scope;
using nn::Value;

/// The modules of a convolution and of the norm that follows it.
struct Modules {
  std::string convolution;
  std::string norm;
};

/// A convolution, and the norm that follows it.
struct ConvNorm {
  nn::Convolution convolution;
  nn::BatchNorm norm;
};

struct BlockShape {
  std::size_t stage;
  std::int64_t index;  ///< In its stage.
  std::int64_t in;
  std::int64_t out;
  std::int64_t stride;
};

/// Adds the blocks to a model, and notes timm's name of each tensor that has Transformers'.
class Builder {
 public:
  Builder(const Architecture& architecture, Model& model) : architecture_(architecture), model_(model) {}

  void add_stem(const kernels::ImageTransform& input) {
    const bool pools = architecture_.is_for_imagenet;
    model_.add_block(pools ? "resnet.embedder" : "conv1", [&](const Scope& scope) -> nn::Forward {
      const Modules modules = choose("resnet.embedder.embedder", {"conv1", "bn1"});
      const std::int64_t channels = architecture_.stem_channels;
      const nn::Convolution conv(scope.named(modules.convolution), /*in=*/3, channels, pools ? 7 : 3,
                                 pools ? 2 : 1);
      const nn::BatchNorm norm(scope.named(modules.norm), channels, pools ? nullptr : shortcut_gradient_);
      return [=, shortcut_gradient = shortcut_gradient_](const Value& x) {
        const Value y = norm(conv.on_images(x, input));
        return pools ? nn::max_pool(y, shortcut_gradient) : y;
      };
    });
  }

  void add_block(const BlockShape& shape) {
    const std::string name = architecture_.is_for_imagenet ? transformers_name(shape) : timm_name(shape);
    model_.add_block(name, [&](const Scope& scope) {
      const std::int64_t inner = shape.out / Architecture::kReduction;
      const std::int64_t early_stride = architecture_.strides_first ? shape.stride : 1;
      if (architecture_.has_bottlenecks) {
        return residual(scope, shape,
                        {{shape.in, inner, 1, early_stride},
                         {inner, inner, 3, shape.stride / early_stride},
                         {inner, shape.out, 1, 1}});
      }
      return residual(scope, shape, {{shape.in, shape.out, 3, shape.stride}, {shape.out, shape.out, 3, 1}});
    });
  }

  void add_head(std::int64_t classes) {
    const bool is_renamed = architecture_.is_for_imagenet;
    model_.add_block(is_renamed ? "classifier.1" : "fc", nn::image_head, architecture_.channels.back(),
                     classes);
    if (is_renamed) note_timm_names("classifier.1", "fc", {"weight", "bias"});
  }

 private:
  struct Filter {
    std::int64_t in;
    std::int64_t out;
    std::int64_t side;
    std::int64_t stride;
  };

  static std::string transformers_name(const BlockShape& shape) {
    return fmt::format("resnet.encoder.stages.{}.layers.{}", shape.stage, shape.index);
  }
  static std::string timm_name(const BlockShape& shape) {
    return fmt::format("layer{}.{}", shape.stage + 1, shape.index);
  }

  void note_timm_names(const std::string& module, const std::string& in_timm,
                       std::initializer_list<const char*> tensors) {
    for (const char* tensor : tensors) model_.tied_names[module + "." + tensor] = in_timm + "." + tensor;
  }

  /// The architecture's names for what Transformers calls `module`. timm's are torchvision's.
  Modules choose(const std::string& module, const Modules& in_timm) {
    if (!architecture_.is_for_imagenet) return in_timm;
    Modules own{module + ".convolution", module + ".normalization"};
    note_timm_names(own.convolution, in_timm.convolution, {"weight"});
    note_timm_names(own.norm, in_timm.norm, {"weight", "bias", "running_mean", "running_var"});
    return own;
  }

  [[nodiscard]] ConvNorm conv_norm(const Scope& scope, const Modules& modules, const Filter& filter,
                                   bool ends_block) const {
    return {{scope.named(modules.convolution), filter.in, filter.out, filter.side, filter.stride},
            {scope.named(modules.norm), filter.out, ends_block ? shortcut_gradient_ : nullptr}};
  }

  nn::Forward residual(const Scope& scope, const BlockShape& shape, const std::vector<Filter>& filters) {
    const std::size_t count = filters.size();
    const std::string own = transformers_name(shape);
    const std::string timm = timm_name(shape);
    std::vector<ConvNorm> layers;  // The branch's, and then any projection.
    for (std::size_t i = 0; i < count; ++i) {
      const Modules modules =
          choose(fmt::format("{}.layer.{}", own, i),
                 {fmt::format("{}.conv{}", timm, i + 1), fmt::format("{}.bn{}", timm, i + 1)});
      layers.push_back(conv_norm(scope, modules, filters[i], /*ends_block=*/i + 1 == count));
    }
    const bool keeps_shape = shape.in == shape.out && shape.stride == 1;
    if (!keeps_shape && architecture_.projects) {
      const Modules modules = choose(own + ".shortcut", {timm + ".downsample.0", timm + ".downsample.1"});
      layers.push_back(
          conv_norm(scope, modules, {shape.in, shape.out, 1, shape.stride}, /*ends_block=*/false));
    }
    return [=](const Value& x) { return run_block(layers, count, keeps_shape, x); };
  }

  static Value run_block(const std::vector<ConvNorm>& layers, std::size_t branch_length, bool keeps_shape,
                         const Value& x) {
    std::vector<nn::Filters> filters(layers.size());
    std::ranges::transform(layers, filters.begin(),
                           [](const ConvNorm& layer) { return nn::Filters{&layer.convolution}; });
    nn::lay_out(x, filters);
    const bool projects = layers.size() > branch_length;
    auto [y, projected] =
        projects ? filters.front().beside(filters.back(), x) : std::pair(filters.front()(x), Value());
    for (std::size_t i = 1; i < branch_length; ++i) y = filters[i](layers[i - 1].norm(y));
    const nn::BatchNorm& last = layers[branch_length - 1].norm;
    if (projects) return last(y, projected, &layers.back().norm);
    return last(y, keeps_shape ? x : nn::subsample(x));
  }

  const Architecture& architecture_;
  Model& model_;
  std::shared_ptr<nn::ShortcutGradient> shortcut_gradient_ = std::make_shared<nn::ShortcutGradient>();
};

}  // namespace

Model build(const Architecture& architecture, const kernels::ImageTransform& input, std::int64_t classes) {
  Model model;
  if (architecture.is_for_imagenet) model.base_prefix = "resnet";
  Builder builder(architecture, model);
  builder.add_stem(input);
  std::int64_t channels = architecture.stem_channels;
  for (std::size_t stage = 0; stage < architecture.depths.size(); ++stage) {
    for (std::int64_t index = 0; index < architecture.depths[stage]; ++index) {
      const std::int64_t in = std::exchange(channels, architecture.channels[stage]);
      const bool strides = index == 0 && (stage > 0 || architecture.first_stage_strides);
      builder.add_block({stage, index, in, channels, strides ? 2 : 1});
    }
  }
  builder.add_head(classes);
  return model;
}

}  // namespace dstrain::models::resnet
