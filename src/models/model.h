#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "kernels/bias_gelu.h"
#include "models/hub_config.h"
#include "nn/network.h"

namespace dstrain::models {

/// A network, and how it is named in Hugging Face's files.
struct Model : nn::Network {
  /// The first part of every name but the task head's. Weights saved without a head lack it. May be
  /// empty.
  std::string base_prefix;
  /// The other name of each tensor that Transformers ties to another, or that timm names otherwise. A file
  /// may hold either.
  std::map<std::string, std::string> tied_names;
  HubConfig::Draft hub_config;

  [[nodiscard]] std::vector<const params::TensorSpec*> tensors() const;
  /// Those that a run saves: all but LoRA's base.
  [[nodiscard]] std::vector<const params::TensorSpec*> saved_tensors() const;
  /// Of those, in fp32.
  [[nodiscard]] std::int64_t saved_bytes() const;
  /// Those of the `missing` tensors that fine-tuning does not start afresh. It does so with a whole head, and
  /// with the `additions`.
  [[nodiscard]] std::vector<std::string> unexpected_among(std::span<const std::string> missing) const;
  /// Statistics are not parameters.
  [[nodiscard]] std::int64_t parameter_count(bool only_frozen = false) const;

  /// Freezes the tensors whose names begin with one of `prefixes`, which may leave out the base prefix. A
  /// number is never cut: "layer.1" does not match "layer.10". Throws InputError for a prefix that matches
  /// nothing.
  void freeze(std::span<const std::string> prefixes);
};

}  // namespace dstrain::models
