#include "tokenizer/decoder.h"

#include "base/error.h"
#include "tokenizer/characters.h"

namespace dstrain::tokenizer {

Decoder::Decoder(const JsonNode& description)
    : type_(description.at("type").text()), place_(description.at("type").place()) {
  if (type_ == "WordPiece") continuation_ = description.at("prefix").text();
}

std::string Decoder::decode(std::string_view token, bool is_added) const {
  const std::string spelling(token);
  if (type_ == "ByteLevel") return is_added ? spelling : bytes_spelt_by(token).value_or(spelling);
  if (type_ == "WordPiece" && token.starts_with(continuation_)) return spelling.substr(continuation_.size());
  if (type_ == "WordPiece" || type_.empty()) return " " + spelling;
  throw InputError(
      "{} is {}, which dstrain does not implement, so it cannot turn tokens into text. It has ByteLevel and "
      "WordPiece",
      place_, json_quote(type_));
}

}  // namespace dstrain::tokenizer
