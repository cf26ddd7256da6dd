#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "tokenizer/added_tokens.h"
#include "tokenizer/files.h"
#include "tokenizer/tokenizer.h"

namespace dstrain::tokenizer {

/// A special token's key in tokenizer_config.json, and what it is usually called where that has none.
struct RoleName {
  Role role;
  std::string_view key;
  std::array<std::string_view, 2> usual_tokens;
};

/// In the order in which Transformers gives ids to those that the vocabulary lacks.
inline constexpr auto kRoleNames = std::to_array<RoleName>({
    {Role::kBos, "bos_token", {"<|endoftext|>", "<s>"}},
    {Role::kEos, "eos_token", {"<|endoftext|>", "</s>"}},
    {Role::kUnknown, "unk_token", {"[UNK]", "<unk>"}},
    {Role::kSep, "sep_token", {"[SEP]", "</s>"}},
    {Role::kPad, "pad_token", {"[PAD]", "<pad>"}},
    {Role::kCls, "cls_token", {"[CLS]", "<s>"}},
    {Role::kMask, "mask_token", {"[MASK]", "<mask>"}},
});

/// What Transformers keeps beside the vocabulary: in tokenizer_config.json, and in older releases also in
/// special_tokens_map.json and added_tokens.json.
struct TokenizerConfig {
  /// Which steps a tokenizer class builds where there is no tokenizer.json.
  enum class Family : std::uint8_t { kUnstated, kBert, kGpt2, kRoberta };

  /// Throws InputError, also for a tokenizer_class that is not implemented.
  explicit TokenizerConfig(const Files& files);

  [[nodiscard]] std::optional<JsonNode> find(std::string_view key) const {
    return root ? root->find(key) : std::nullopt;
  }
  [[nodiscard]] bool flag(std::string_view key, bool otherwise) const {
    return root ? root->flag(key, otherwise) : otherwise;
  }

  std::optional<JsonNode> root;  ///< tokenizer_config.json
  Family family = Family::kUnstated;
  std::string class_of_model;  ///< The class that the model's config.json names or implies, if any.
  std::map<Role, AddedToken> named_tokens;
  /// The added tokens in the order of their ids, and then every special token.
  std::vector<AddedToken> added_tokens;
};

}  // namespace dstrain::tokenizer
