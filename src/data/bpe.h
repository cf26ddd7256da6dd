#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace dstrain::data {

struct BpeTables;

/// GPT-2's byte-level tokenizer. Ids are those of Hugging Face's. Copies are cheap, and threads may share
/// one.
class Bpe {
 public:
  static constexpr std::string_view kEndOfText = "<|endoftext|>";

  /// Reads vocab.json and merges.txt, or else tokenizer.json. Throws InputError, also for a tokenizer of
  /// another kind, whose ids this one would get wrong.
  static Bpe load(const std::filesystem::path& folder);

  /// The 256 bytes and <|endoftext|>, with no merges.
  static Bpe bytes_only();

  /// Writes vocab.json, merges.txt and tokenizer_config.json, as `load` and Transformers' AutoTokenizer read
  /// them. That truncates a text to the model's `positions`.
  void save(const std::filesystem::path& folder, std::int64_t positions) const;

  /// The tokens of UTF-8 `text`. A literal <|endoftext|> becomes that token.
  [[nodiscard]] std::vector<std::int32_t> encode(std::string_view text) const;

  /// What a token stands for, which may be part of a character.
  [[nodiscard]] std::string bytes_of(std::int32_t id) const;

  [[nodiscard]] std::int64_t vocabulary_size() const;
  [[nodiscard]] std::int32_t end_of_text_id() const;

  /// A hash of everything that decides what `encode` returns.
  [[nodiscard]] std::uint64_t fingerprint() const;

  /// The last place in `text` where it can be cut without changing its tokens, whatever comes after it. 0 if
  /// there is none.
  [[nodiscard]] std::size_t last_cut(std::string_view text) const;

 private:
  explicit Bpe(std::shared_ptr<const BpeTables> tables);

  std::shared_ptr<const BpeTables> tables_;
};

}  // namespace dstrain::data
