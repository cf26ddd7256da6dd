#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace dstrain::data {

/// A token and the bytes [begin, end) of the text that it came from.
struct Token {
  std::int32_t id = 0;
  std::int32_t begin = 0;
  std::int32_t end = 0;
};

/// BERT's tokenizer. Ids and offsets are those of Hugging Face's. Threads may share one.
class WordPiece {
 public:
  struct Options {
    bool lower_case = true;
    bool strip_accents = true;
    bool split_chinese = true;  ///< Each CJK ideograph is a word.
  };

  static constexpr std::array<std::string_view, 5> kSpecialTokens{"[PAD]", "[UNK]", "[CLS]", "[SEP]",
                                                                  "[MASK]"};

  /// A token's id is its place in `vocabulary`. Throws InputError, naming `source`, if [UNK], [CLS] or [SEP]
  /// is missing.
  WordPiece(std::vector<std::string> vocabulary, Options options, std::string_view source);

  /// Reads vocab.txt, or else the vocabulary in tokenizer.json, and tokenizer_config.json if it is there.
  /// Where that does not give the casing, the vocabulary does. Throws InputError.
  static WordPiece load(const std::filesystem::path& folder);

  /// Writes vocab.txt and tokenizer_config.json, as `load` and Transformers' AutoTokenizer read them.
  /// That truncates a text to the model's `positions`.
  void save(const std::filesystem::path& folder, std::int64_t positions) const;

  /// The tokens of UTF-8 `text`, with no [CLS] or [SEP] added.
  [[nodiscard]] std::vector<Token> encode(std::string_view text) const;

  /// The last place in `text` where it can be cut without changing its ids, whatever comes after it. 0 if
  /// there is none.
  [[nodiscard]] std::size_t last_cut(std::string_view text) const;

  [[nodiscard]] std::int64_t vocabulary_size() const { return std::ssize(vocabulary_); }
  [[nodiscard]] std::int32_t cls_id() const { return cls_id_; }
  [[nodiscard]] std::int32_t sep_id() const { return sep_id_; }
  [[nodiscard]] std::optional<std::int32_t> id_of(std::string_view token) const;
  [[nodiscard]] const std::string& token_of(std::int32_t id) const { return vocabulary_.at(id); }
  [[nodiscard]] const Options& options() const { return options_; }

  /// A hash of everything that decides what `encode` returns.
  [[nodiscard]] std::uint64_t fingerprint() const;

 private:
  struct TextHash : std::hash<std::string_view> {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
  };
  class Word;

  void encode_plain(std::string_view text, std::size_t begin, std::vector<Token>& tokens) const;
  void encode_word(const Word& word, std::vector<Token>& tokens) const;

  std::vector<std::string> vocabulary_;
  std::unordered_map<std::string, std::int32_t, TextHash, std::equal_to<>> ids_;
  Options options_;
  std::int32_t unknown_id_ = 0;
  std::int32_t cls_id_ = 0;
  std::int32_t sep_id_ = 0;
};

}  // namespace dstrain::data
