#include "tasks/classify/keys.h"

#include "models/heads.h"
#include "tasks/classes.h"

namespace dstrain::tasks::classify {
namespace {

// clang-format off
void declare(config::KeyTable& t) {
  declare_labels(t);
  t.experiment("image_size", config::rules::whole(data::Resize::kMinSide, data::Resize::kMaxSide), "",
               "Pixels along each side of what the model sees; else the weights', or 32 for a CIFAR network").also_called("img_size");
  t.experiment("random_crop", config::rules::flag(), "true", "Train on a random part of each image");
  t.experiment("random_flip", config::rules::flag(), "true", "Mirror half of the training images, left to right");
}
// clang-format on

config::Options read(config::Values& values, const config::Model& model) {
  Options options{model.options.as<models::ImageInput>(), read_labels(values)};
  models::ImageInput& input = options.input;
  input.resize.side = static_cast<int>(values.take("data.image_size").whole.value_or(input.resize.side));
  if (!values.take("data.random_crop").flag) input.crop = models::ImageInput::Crop::kCentre;
  input.mirrors = values.take("data.random_flip").flag;
  return config::Options::of(options);
}

}  // namespace

config::TaskSchema schema() {
  return {.name = "classify",
          .head = models::heads::kImageClass,
          .declare = declare,
          .read = read,
          .scores = {{"accuracy"}, {"macro_f1"}, {"loss", config::Score::Better::kLower}}};
}

}  // namespace dstrain::tasks::classify
