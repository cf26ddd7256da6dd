#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/framing.h"

/// Turns texts and sentences into the samples that a classifier sees.
namespace dstrain::data {

struct LabelledSample {
  tokenizer::Ids ids;
  std::int32_t second_segment = 0;   ///< Where token type 1 begins.
  std::vector<std::int32_t> rows;    ///< The tokens at which the labels are predicted, in order.
  std::vector<std::int32_t> labels;  ///< Left to the caller.
  bool is_cut = false;               ///< Whether it lacks some of its example's tokens.
};

/// Threads may share one.
class SampleEncoder {
 public:
  enum class Kind : std::uint8_t {
    kFirstToken,  ///< A text or a pair, whose label an encoder predicts at its first token.
    kLastToken,   ///< The same for a decoder, at its last.
    kWords,       ///< A sentence, with a label at the first token of each word.
  };

  /// Throws InputError if `max_length` leaves no room beside the special tokens. A decoder's `tokenizer` has
  /// a pad token.
  SampleEncoder(Kind kind, Tokenizer tokenizer, std::int64_t max_length);

  /// One sample for a text or a pair, which is cut as Transformers' truncation does, from the end of the
  /// longer text. A sentence that is too long makes several, which overlap, and label each word once between
  /// them.
  [[nodiscard]] std::vector<LabelledSample> encode(std::span<const std::string> texts) const;

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] std::int64_t max_length() const { return max_length_; }
  /// A hash of all that decides the samples.
  [[nodiscard]] std::uint64_t fingerprint() const;

 private:
  [[nodiscard]] LabelledSample encode_texts(std::span<const std::string> texts) const;
  [[nodiscard]] std::vector<LabelledSample> encode_words(std::span<const std::string> words) const;

  Kind kind_;
  Tokenizer tokenizer_;
  std::int64_t max_length_;
  Template single_;
  Template pair_;
  std::int32_t filler_;  ///< Stands for a word or a text that has no token.
};

/// The same tokenizer, with what Transformers needs in order to make samples of this kind: a pad token for a
/// decoder, and for words a space before the first as before the others.
Tokenizer tokenizer_for(SampleEncoder::Kind kind, const Tokenizer& tokenizer);

}  // namespace dstrain::data
