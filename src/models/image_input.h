#pragma once

#include <array>
#include <string>

#include "config/catalog.h"
#include "data/images/resize.h"
#include "kernels/images.h"
#include "models/hub_config.h"

namespace dstrain::models {

inline constexpr const char* kPreprocessorFile = "preprocessor_config.json";

/// How a model of images is given them. By default, as ImageNet's ResNets are.
struct ImageInput {
  using Crop = kernels::ImageTransform::Crop;
  using Colours = std::array<double, kernels::ImageTransform::kColours>;

  data::Resize resize{data::Resize::Rule::kConvNext, 224, 0.875, data::Resize::Filter::kBicubic};
  Colours mean{0.485, 0.456, 0.406};
  Colours deviation{0.229, 0.224, 0.225};
  Crop crop = Crop::kResized;
  bool mirrors = true;

  [[nodiscard]] kernels::ImageTransform transform() const;

  bool operator==(const ImageInput&) const = default;
};

/// The side at `key`, or `fallback`. Throws InputError for one that is too small or too large.
int image_side_in(const HubConfig& file, const std::string& key, std::int64_t fallback);

// These two throw InputError, naming the key, for what dstrain cannot do.
/// What the preprocessor_config.json in `folder` says, if it has one.
ImageInput read_preprocessor(const fs::path& folder);
/// What the "pretrained_cfg" in timm's config.json says.
ImageInput read_timm_input(const HubConfig& hub);

/// The preprocessor_config.json of an input whose rule is `kConvNext`.
std::string preprocessor_text(const ImageInput& input);

/// What weights say of their input, in the form in which `Family::read_weights` hands it to the family's
/// `read`, and back. Without weights it gives `usual`.
config::Weights::Keys keys_of(const ImageInput& input);
ImageInput image_input_of(const config::Weights* weights, ImageInput usual);

}  // namespace dstrain::models
