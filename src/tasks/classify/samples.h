#pragma once

#include <memory>
#include <vector>

#include "data/images/image_set.h"
#include "tasks/classes.h"
#include "tasks/classify/keys.h"
#include "tasks/task.h"

namespace dstrain::tasks::classify {

/// The samples of one split.
struct Samples {
  std::shared_ptr<const data::ImageSet> set;  ///< Null for a split that was not opened.
  std::vector<std::int64_t> images;           ///< Each sample's, in `set`.
  std::vector<std::int32_t> labels;           ///< Each sample's class.
  std::uint64_t fingerprint = 0;

  [[nodiscard]] std::int64_t size() const { return std::ssize(images); }
};

/// Both splits, and the classes that their labels count.
struct LabelledImages {
  /// An image that is evaluated is never trained on, even as a copy. Throws InputError.
  LabelledImages(const config::Config& config, const TaskRequest& request);

  [[nodiscard]] const Samples& of(Split split) const { return split == Split::kTrain ? train : eval; }

  Samples train;
  Samples eval;
  Classes classes;
};

}  // namespace dstrain::tasks::classify
