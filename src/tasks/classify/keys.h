#pragma once

#include "config/catalog.h"
#include "models/image_input.h"

namespace dstrain::tasks::classify {

struct Options {
  models::ImageInput input;  ///< The model's, but for what the keys change.
  std::vector<std::string> labels;

  bool operator==(const Options&) const = default;
};

config::TaskSchema schema();

}  // namespace dstrain::tasks::classify
