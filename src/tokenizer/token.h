#pragma once

#include <cstdint>
#include <vector>

namespace dstrain::tokenizer {

using Ids = std::vector<std::int32_t>;

/// A token and the bytes [begin, end) of the text that it came from.
struct Token {
  std::int32_t id = 0;
  std::int32_t begin = 0;
  std::int32_t end = 0;
};

/// The tokens that a post-processor puts around a text, or around a pair of texts.
struct Template {
  Ids before;
  Ids between;  ///< Empty for a single text.
  Ids after;
  /// Whether the second text and what follows it have the token type 1. All else has the type 0,
  bool has_second_type = false;
  /// but for so many of the last tokens of `between`.
  std::int32_t second_type_lead = 0;

  [[nodiscard]] std::int32_t size() const {
    return static_cast<std::int32_t>(before.size() + between.size() + after.size());
  }
};

}  // namespace dstrain::tokenizer
