// BERT's model: takes the longest known piece of a word again and again.

#include <algorithm>

#include "base/error.h"
#include "base/hash.h"
#include "base/unicode.h"
#include "tokenizer/model.h"

namespace dstrain::tokenizer {
namespace {

class WordPiece final : public Model {
 public:
  WordPiece(Vocabulary tokens, WordPieceOptions options)
      : Model(std::move(tokens)), options_(std::move(options)) {
    for (const auto& [token, id] : vocabulary().entries()) longest_ = std::max(longest_, token.size());
  }

  void encode(std::string_view word, std::vector<Token>& tokens) const override {
    const std::size_t token_count = tokens.size();
    if (!is_too_long(word) && cut(word, tokens)) return;
    tokens.resize(token_count);
    tokens.push_back({options_.unknown_id, 0, static_cast<std::int32_t>(word.size())});
  }

  [[nodiscard]] std::uint64_t fingerprint() const override {
    return hash_text(fmt::format("WordPiece {} {} {}", options_.unknown_id, options_.max_word_length,
                                 options_.continuation));
  }

 private:
  [[nodiscard]] bool is_too_long(std::string_view word) const {
    const auto starts_character = [](unsigned char byte) { return (byte & 0xC0U) != 0x80U; };
    return std::ssize(word) > options_.max_word_length &&
           std::ranges::count_if(word, starts_character) > options_.max_word_length;
  }

  /// Returns false if some part of the word is no token.
  bool cut(std::string_view word, std::vector<Token>& tokens) const {
    std::string piece;
    for (std::size_t begin = 0, end = 0; begin < word.size(); begin = end) {
      const std::string_view prefix = begin == 0 ? "" : std::string_view(options_.continuation);
      end = word.size() - begin > longest_ ? previous_code_point(word, begin + longest_ + 1) : word.size();
      std::optional<std::int32_t> id;
      for (; end > begin; end = previous_code_point(word, end)) {
        id = vocabulary().id_of(piece.assign(prefix).append(word, begin, end - begin));
        if (id) break;
      }
      if (!id) return false;
      tokens.push_back({*id, static_cast<std::int32_t>(begin), static_cast<std::int32_t>(end)});
    }
    return true;
  }

  WordPieceOptions options_;
  std::size_t longest_ = 0;  ///< The bytes of the longest token.
};

}  // namespace

std::unique_ptr<Model> make_wordpiece(Vocabulary vocabulary, WordPieceOptions options) {
  return std::make_unique<WordPiece>(std::move(vocabulary), std::move(options));
}

}  // namespace dstrain::tokenizer
