#pragma once

#include "config/catalog.h"
#include "models/classifiers.h"
#include "models/heads.h"
#include "models/model.h"

namespace dstrain::models {

struct ImageInput;

/// What a model is built from, besides its section of the config.
struct ModelInputs {
  std::int64_t vocabulary_size = 0;  ///< The tokenizer's tokens, or the classes.
  /// Those of bos_token_id, eos_token_id and pad_token_id that the tokenizer has.
  HubConfig::Values token_ids;
  std::string tokenizer_class;  ///< Empty unless the tokenizer's files leave it to config.json.
  std::optional<HubConfig> pretrained;
  /// Whose tokenizer it is.
  enum class Source : std::uint8_t { kWeights, kInPlaceOfWeights, kElsewhere } tokenizer = Source::kElsewhere;
  std::vector<std::string> classes;    ///< Empty unless the task classifies.
  const ImageInput* images = nullptr;  ///< The task's, if its samples are images.

  /// Gives a config.json those of the `keys` that are in `token_ids`, unless the weights' own tokenizer has
  /// them there. It names the tokenizer's class if that is not the `usual_class` of its model type.
  void describe_tokenizer(std::initializer_list<const char*> keys, std::string_view usual_class,
                          HubConfig::Draft& draft) const;
  /// Makes it that of a decoder that classifies texts, whose classes in Transformers begin with `stem`. Those
  /// find a text's last token by the pad token, so that must be the tokenizer's.
  void describe_decoder_classifier(std::string_view stem, HubConfig::Draft& draft) const;

  /// The rows of the token embedding: the weights', if there are any. Throws InputError if the tokenizer does
  /// not fit them.
  [[nodiscard]] std::int64_t embedding_rows() const;
  /// The outputs of a head for the classes. A plan that has not read the data takes two.
  [[nodiscard]] std::int64_t class_count() const { return classes.empty() ? 2 : std::ssize(classes); }
};

/// The activation that `key` names, or else `fallback`. Throws InputError for one that is no GELU.
kernels::Gelu gelu_of(const HubConfig& pretrained, const std::string& key, const std::string& fallback);

/// A decoder's recipes, which are made of the same `layers` for either head.
std::vector<config::Recipe> decoder_recipes(const std::vector<std::string>& layers);

/// The preset and the head that run some weights as they are.
struct Identity {
  std::string name;
  std::string head;
};

/// All that the rest of dstrain knows of the models in one folder.
struct Family {
  config::FamilySchema schema;  ///< Its presets, recipes and keys.
  /// What the config.json of pretrained weights says of those keys. Throws InputError if it is not this
  /// family's.
  config::Weights::Keys (*read_weights)(const HubConfig& pretrained) = nullptr;
  Model (*build)(const config::Model& config, const ModelInputs& inputs) = nullptr;
  /// None unless these weights, which have these tensors, are of this family.
  std::optional<Identity> (*identify)(const HubConfig& pretrained,
                                      std::span<const std::string> tensors) = nullptr;
  // For weights that have no config.json.
  std::vector<std::string> keys_without_tensors;     ///< No tensor shows these, so the user must give them.
  std::string layout_keys = "the keys under model";  ///< What to check if the tensors' names differ.
  /// The size of its recipes' tokenizer, for a plan that is made before that is downloaded. Null if it has
  /// none.
  std::int64_t (*usual_vocabulary)(const config::Model& config) = nullptr;
  /// The hub's weights for a preset, by its name, where a recipe leaves it to the user whether to start from
  /// them.
  std::map<std::string, std::string> optional_weights;
  /// Whether its first preset is taken for weights that are not at hand, in a config that names only its
  /// task.
  bool takes_unseen_weights = false;
  /// The classes of these weights, if they have a `head` of that kind. Null if no head of the family has any.
  std::vector<std::string> (*read_classes)(const HubConfig& pretrained, const std::string& head) = nullptr;
  bool is_decoder = false;  ///< Whether a token sees only those before it.
};

/// Every family of registry.cpp. The first has the default model.
std::span<const Family> families();

}  // namespace dstrain::models
