#include "models/image_input.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace dstrain::models {
namespace {

using data::Resize;

double crop_pct_in(const HubConfig& file, const std::string& key) {
  const double share = file.number(key, ImageInput().resize.crop_pct);
  if (share < 0.5 || share > 1)
    throw InputError("{}: \"{}\" must be from 0.5 to 1", file.file().string(), key);
  return share;
}

/// One number, or one for each colour.
ImageInput::Colours colours_in(const HubConfig& file, const std::string& key, ImageInput::Colours colours) {
  const std::optional<JsonNode> node = file.find(key);
  if (!node) return colours;
  const std::vector<JsonNode> numbers =
      node->is_list() ? node->elements() : std::vector(colours.size(), *node);
  node->require(numbers.size() == colours.size(), "a number for each of red, green and blue");
  std::ranges::transform(numbers, colours.begin(), &JsonNode::number);
  return colours;
}

ImageInput::Colours deviations_in(const HubConfig& file, const std::string& key,
                                  const ImageInput::Colours& fallback) {
  const ImageInput::Colours deviations = colours_in(file, key, fallback);
  if (std::ranges::min(deviations) <= 0)
    throw InputError("{}: \"{}\" must be positive", file.file().string(), key);
  return deviations;
}

/// The numbers of an input that its weights decide, by the names under which they are handed on.
template <class Input, class Visit>
void visit_numbers(Input& input, const Visit& visit) {
  visit("image.side", input.resize.side);
  visit("image.crop_pct", input.resize.crop_pct);
  visit("image.filter", input.resize.filter);
  for (std::size_t i = 0; i < input.mean.size(); ++i) {
    visit(fmt::format("image.mean.{}", i), input.mean[i]);
    visit(fmt::format("image.deviation.{}", i), input.deviation[i]);
  }
}

}  // namespace

kernels::ImageTransform ImageInput::transform() const {
  kernels::ImageTransform made{
      .side = resize.side, .stored_side = resize.stored_side(), .crop = crop, .mirrors = mirrors};
  std::ranges::copy(mean, made.mean);
  std::ranges::copy(deviation, made.deviation);
  return made;
}

int image_side_in(const HubConfig& file, const std::string& key, std::int64_t fallback) {
  const std::optional<JsonNode> side = file.find(key);
  return static_cast<int>(side ? side->integer_in(Resize::kMinSide, Resize::kMaxSide) : fallback);
}

// What the file leaves out has ConvNextImageProcessor's default.
ImageInput read_preprocessor(const fs::path& folder) {
  ImageInput input;
  if (!fs::exists(folder / kPreprocessorFile)) return input;
  const HubConfig file(folder / kPreprocessorFile);
  const std::string type = file.text("image_processor_type", file.text("feature_extractor_type", "ConvNext"));
  if (!type.starts_with("ConvNext")) file.require("image_processor_type", "ConvNextImageProcessor");
  if (!type.starts_with("ConvNext")) file.require("feature_extractor_type", "ConvNextFeatureExtractor");
  for (const char* step : {"do_resize", "do_rescale"}) file.require(step, true);
  file.require("do_center_crop", false);
  file.require("rescale_factor", 1.0 / 255);

  const std::optional<JsonNode> size = file.find("size");
  const bool is_object = size && size->is_object();
  if (is_object) size->require(size->find("shortest_edge").has_value(), "an object with \"shortest_edge\"");
  input.resize.side = image_side_in(file, is_object ? "size.shortest_edge" : "size", Resize::kStretchedSide);
  input.resize.crop_pct = crop_pct_in(file, "crop_pct");
  if (const std::optional<JsonNode> filter = file.find("resample")) {
    filter->require(filter->value() == 2 || filter->value() == 3, "2 (bilinear) or 3 (bicubic)");
    input.resize.filter = static_cast<Resize::Filter>(filter->integer());
  }
  const bool normalises = file.flag("do_normalize", true);
  input.mean = normalises ? colours_in(file, "image_mean", {0.5, 0.5, 0.5}) : ImageInput::Colours{0, 0, 0};
  input.deviation =
      normalises ? deviations_in(file, "image_std", {0.5, 0.5, 0.5}) : ImageInput::Colours{1, 1, 1};
  return input;
}

ImageInput read_timm_input(const HubConfig& hub) {
  ImageInput input;
  input.resize.side = image_side_in(hub, "pretrained_cfg.input_size.1", input.resize.side);
  hub.require("pretrained_cfg.input_size.0", std::int64_t{kernels::ImageTransform::kColours});
  hub.require("pretrained_cfg.input_size.2", std::int64_t{input.resize.side});
  hub.require("pretrained_cfg.crop_mode", "center");
  input.resize.crop_pct = crop_pct_in(hub, "pretrained_cfg.crop_pct");
  if (hub.text("pretrained_cfg.interpolation", "") == "bilinear") {
    input.resize.filter = Resize::Filter::kBilinear;
  } else {
    hub.require("pretrained_cfg.interpolation", "bicubic");
  }
  input.mean = colours_in(hub, "pretrained_cfg.mean", input.mean);
  input.deviation = deviations_in(hub, "pretrained_cfg.std", input.deviation);
  return input;
}

std::string preprocessor_text(const ImageInput& input) {
  const nlohmann::json file = {{"image_processor_type", "ConvNextImageProcessor"},
                               {"do_resize", true},
                               {"size", {{"shortest_edge", input.resize.side}}},
                               {"crop_pct", input.resize.crop_pct},
                               {"resample", static_cast<int>(input.resize.filter)},
                               {"do_rescale", true},
                               {"rescale_factor", 1.0 / 255},
                               {"do_normalize", true},
                               {"image_mean", input.mean},
                               {"image_std", input.deviation}};
  return file.dump(2) + "\n";
}

config::Weights::Keys keys_of(const ImageInput& input) {
  config::Weights::Keys keys;
  visit_numbers(input, [&](const std::string& name, auto number) {
    keys[name] = config::Node::of_real(static_cast<double>(number));
  });
  return keys;
}

ImageInput image_input_of(const config::Weights* weights, ImageInput usual) {
  if (weights == nullptr) return usual;
  visit_numbers(usual, [&]<class Number>(const std::string& name, Number& number) {
    number = static_cast<Number>(weights->keys.at(name).number);
  });
  return usual;
}

}  // namespace dstrain::models
