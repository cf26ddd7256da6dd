#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/json_file.h"

namespace dstrain::tokenizer {

/// Tokens and their ids. Some ids may have no token, and some may have two.
class Vocabulary {
 public:
  static constexpr std::int32_t kMaxId = (1 << 22) - 1;

  /// From an object that gives each token's id. Throws InputError.
  static Vocabulary of(const JsonNode& ids);

  /// A token that is added twice keeps the later id, as in Transformers.
  void add(std::string token, std::int32_t id);

  [[nodiscard]] std::optional<std::int32_t> id_of(std::string_view token) const {
    const auto found = ids_.find(token);
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
  }
  /// Empty for an id that has none.
  [[nodiscard]] std::string_view token_of(std::int32_t id) const {
    return id < std::ssize(tokens_) ? std::string_view(tokens_[id]) : "";
  }

  [[nodiscard]] std::int32_t token_count() const { return static_cast<std::int32_t>(ids_.size()); }
  /// One more than the highest id.
  [[nodiscard]] std::int32_t id_count() const { return static_cast<std::int32_t>(tokens_.size()); }
  /// Pairs of a token and its id, in no order.
  [[nodiscard]] const auto& entries() const { return ids_; }

  [[nodiscard]] std::uint64_t fingerprint() const;

 private:
  struct TextHash : std::hash<std::string_view> {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
  };

  std::unordered_map<std::string, std::int32_t, TextHash, std::equal_to<>> ids_;
  std::vector<std::string> tokens_;
};

/// Throws InputError unless `id` is from 0 to Vocabulary::kMaxId.
std::int32_t read_id(const JsonNode& id);

}  // namespace dstrain::tokenizer
