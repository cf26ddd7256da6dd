#pragma once

#include <string>
#include <string_view>

#include "base/json_file.h"

namespace dstrain::tokenizer {

/// The "decoder" of tokenizer.json: from a token back to text. One that is not implemented changes no id, so
/// it is refused only when it is used.
class Decoder {
 public:
  /// Puts a space before each token.
  Decoder() = default;
  explicit Decoder(const JsonNode& description);

  /// What `token` adds to the text before it. Throws InputError.
  [[nodiscard]] std::string decode(std::string_view token, bool is_added) const;

 private:
  std::string type_;
  std::string place_;
  std::string continuation_;  ///< WordPiece's mark of a token that goes on a word.
};

}  // namespace dstrain::tokenizer
