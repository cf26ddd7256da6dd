#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/token.h"

namespace dstrain::tokenizer {

class Files;

/// What a special token is for, by Transformers' names.
enum class Role : std::uint8_t { kBos, kEos, kUnknown, kSep, kPad, kCls, kMask };

/// A Hugging Face tokenizer, which gives the ids of the `tokenizers` library. It cuts the added tokens out of
/// a text, normalises the rest, splits that into words, and has its model cut each word into tokens. Copies
/// are cheap, and threads may share one.
class Tokenizer {
 public:
  /// Follows the folder's tokenizer.json, or else builds the same steps from vocab.txt, or from vocab.json
  /// and merges.txt. Throws InputError, which names any step or tokenizer_class that is not implemented.
  static Tokenizer load(const std::filesystem::path& folder);
  /// The same from the contents of files, by their names. `source` stands for their folder in messages.
  static Tokenizer of_files(std::map<std::string, std::string, std::less<>> contents,
                            std::string_view source);

  /// The tokenizer that its files give once tokenizer_config.json has the members of `settings`.
  [[nodiscard]] Tokenizer with_settings(const nlohmann::json& settings) const;

  /// Copies the files that it was read from, byte for byte, and adds to tokenizer_config.json only what
  /// Transformers would otherwise take differently. One that is new has the model's `positions`.
  void save(const std::filesystem::path& folder, std::int64_t positions) const;

  /// The tokens of UTF-8 `text`, with no template around them. Offsets are at whole characters. Throws
  /// InputError if a step passes its limit of time or memory.
  [[nodiscard]] std::vector<Token> encode(std::string_view text) const;
  [[nodiscard]] Ids ids_of(std::string_view text) const;
  /// The last place in `text` where it can be cut without changing its ids, whatever comes before or after
  /// it. 0 if there is none.
  [[nodiscard]] std::size_t last_cut(std::string_view text) const;
  /// The ids of the text that follows such a cut. It lacks any prefix that the start of a text is given.
  [[nodiscard]] Ids ids_after_cut(std::string_view text) const;

  /// What the post-processor puts around one text, and around two.
  [[nodiscard]] const Template& single_template() const;
  [[nodiscard]] const Template& pair_template() const;

  /// One more than the highest id: the rows that an embedding needs.
  [[nodiscard]] std::int64_t vocabulary_size() const;
  [[nodiscard]] std::optional<std::int32_t> id_of(std::string_view token) const;
  [[nodiscard]] std::optional<std::int32_t> id_of(Role role) const;
  /// The special tokens that the tokenizer's config names, by keys such as "eos_token".
  [[nodiscard]] const std::map<std::string, std::string>& named_tokens() const;
  /// Whether it is an added token that is marked as special.
  [[nodiscard]] bool is_special(std::int32_t id) const;
  /// As the vocabulary spells it. Empty for an id that has no token.
  [[nodiscard]] std::string_view token_of(std::int32_t id) const;
  /// What the token adds to a text, with any space before it. That may be part of a character. Throws
  /// InputError if the decoder is not implemented.
  [[nodiscard]] std::string text_of(std::int32_t id) const;
  /// The whole text of `ids` as valid UTF-8, with its special tokens. Throws as `text_of` does.
  [[nodiscard]] std::string decode(std::span<const std::int32_t> ids) const;

  /// Its class in Transformers, if its own files leave that to the model's config.json. Otherwise empty.
  [[nodiscard]] const std::string& implied_class() const;
  /// Those that it was read from.
  [[nodiscard]] const Files& files() const;
  /// Where it came from, for messages.
  [[nodiscard]] std::string source() const;
  /// A hash of everything that decides what `encode` returns, whichever files said it.
  [[nodiscard]] std::uint64_t fingerprint() const;

 private:
  struct State;

  explicit Tokenizer(Files files);

  std::shared_ptr<const State> state_;
};

}  // namespace dstrain::tokenizer
