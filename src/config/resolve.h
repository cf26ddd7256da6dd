#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "config/catalog.h"
#include "config/config.h"
#include "config/screen.h"
#include "config/sections.h"
#include "config/values.h"

namespace dstrain::config {

/// Everything that a Config follows from.
struct Inputs {
  Screened user;
  Catalog catalog;
  std::optional<std::int64_t> ranks;
  // Known at launch.
  std::optional<EarlierRun> earlier;
  std::optional<Weights> weights;
  bool weights_have_tokenizer = true;
  std::optional<std::int64_t> training_samples;
  std::optional<std::int64_t> fitted_micro_batch;
  std::optional<std::filesystem::path> folder;  ///< The default train.output_dir that was found or made.
  /// Those from before launch, which stand for the run whatever is learnt later.
  std::optional<Fingerprints> fingerprints;
};

struct Resolution {
  Config config;
  Decisions decisions;
  std::vector<std::string> notes;
  Fingerprints fingerprints;
};

/// Decides every honoured key. The result means nothing if `report` has errors.
Resolution resolve(const Inputs& inputs, Report& report);

}  // namespace dstrain::config
