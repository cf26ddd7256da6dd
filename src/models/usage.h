#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "config/config.h"
#include "models/hub_config.h"

namespace dstrain::models {

/// How a model's inputs were cut in training. Its config.json keeps this, so that a folder that has left its
/// run still predicts as the run evaluated.
struct Usage {
  static Usage of(const config::Config& config, bool may_abstain);
  /// Empty for a model that dstrain did not write.
  static Usage of(const HubConfig& hub);

  /// Replaces what the weights' config.json says of an earlier run's.
  void add_to(HubConfig::Draft& draft) const;

  std::map<std::string, std::int64_t> lengths;  ///< By their keys under `data`.
  double mask_probability = 0;                  ///< 0 if it masked nothing.
  bool may_abstain = false;                     ///< It has seen questions with no answer.
};

}  // namespace dstrain::models
