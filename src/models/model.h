#pragma once

#include <deque>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "config/catalog.h"
#include "config/settings.h"
#include "models/footprint.h"
#include "models/hub_config.h"
#include "models/routing.h"
#include "params/block.h"

namespace dstrain::models {

/// A matrix product or a convolution of the forward pass, as the model defines it: with no padding.
struct Product {
  /// An image counts as one token. Pairs are those within a sample.
  enum class Per : std::uint8_t { kToken, kLabel, kPairOfTokens };

  std::size_t block = 0;
  Per per = Per::kToken;
  double multiply_adds = 0;
  const params::TensorSpec* weight = nullptr;  ///< Null if both factors are activations.
};

/// A list of blocks and the descriptions of their parameters. It holds no tensors until an engine binds them,
/// and knows nothing of ranks, stages or shards.
struct Model {
  Model() = default;
  Model(Model&&) noexcept = default;  // Blocks point into `param_sets`, so it cannot be copied.
  Model& operator=(Model&&) noexcept = default;

  std::deque<params::ParamSet> param_sets;
  std::vector<params::Block> blocks;
  /// Set in a model that predicts words: what its last block makes of rows of its input, short of the loss.
  /// [rows, padded vocabulary]. That block's weights must be in place.
  std::function<at::Tensor(const at::Tensor& x)> word_logits;
  /// Names the operations of all the blocks in turn, so that their memory can be planned.
  std::function<void(Footprint& footprint)> trace;
  std::vector<Product> products;  ///< What its FLOPs are counted from.
  /// The first part of every name but the task head's. Weights saved without a head lack it. May be
  /// empty.
  std::string base_prefix;
  /// Tensors outside the head that pretrained weights are not expected to have.
  std::set<std::string> additions;
  HubConfig::Draft hub_config;

  /// How many values its operations add up over a step, in `Pass::tallies`.
  std::int64_t tally_count = 0;
  /// If set, runs on the device after each step's update, with the tallies summed over the ranks. It must
  /// change nothing if the step was skipped.
  std::function<void(const params::Pass& pass)> end_step;
  /// Set in a model with experts: reads a step's tallies, on the host.
  std::function<Routing(std::span<const float> tallies)> routing;
  /// False if a step reads device values on the host, and so cannot be captured.
  bool capturable = true;

  [[nodiscard]] std::vector<const params::TensorSpec*> tensors() const;
  /// Whether starting this tensor afresh is part of fine-tuning.
  [[nodiscard]] bool is_new(const std::string& name) const {
    return additions.contains(name) || (!base_prefix.empty() && !name.starts_with(base_prefix + "."));
  }
  /// Statistics are not parameters.
  [[nodiscard]] std::int64_t parameter_count(bool only_frozen = false) const;

  /// Freezes the tensors whose names begin with one of `prefixes`, which may leave out the base prefix. A
  /// number is never cut: "layer.1" does not match "layer.10". Throws InputError for a prefix that matches
  /// nothing.
  void freeze(std::span<const std::string> prefixes);
};

/// What a model is built from, besides its section of the config.
struct ModelInputs {
  std::int64_t vocabulary_size = 0;  ///< The tokenizer's tokens, or the classes.
  std::int64_t separator = 0;        ///< The token between documents.
  std::optional<HubConfig> pretrained;
  /// Whether the weights come with a tokenizer and the config names another.
  bool replaces_tokenizer = false;

  /// The rows of the token embedding: the weights', if there are any. Throws InputError if the tokenizer does
  /// not fit them.
  [[nodiscard]] std::int64_t embedding_rows() const;
};

/// Values for model.name and model.task.
struct Identity {
  std::string name;
  std::string task;
};

/// Models that share one source file.
struct Family {
  config::Catalog models;
  config::ModelSizes (*sizes_of)(const HubConfig& pretrained);
  Model (*build)(const config::Model& config, const ModelInputs& inputs);
  /// What runs these weights, if they are of this family.
  std::optional<Identity> (*identify)(const HubConfig& pretrained);
  /// The size of its recipes' tokenizer, for a plan that is made before that is downloaded. 0 if it has none.
  std::int64_t usual_vocabulary = 0;
};

}  // namespace dstrain::models
