#pragma once

#include "tasks/class_scores.h"

namespace dstrain::tasks::token_classify {

/// What `predict` is asked to tag.
struct Sentence {
  /// Its words are what BERT takes for them: white space ends one, and each punctuation mark or ideograph is
  /// one.
  static Sentence of_text(std::string text);

  /// Each word's likeliest tag, and the entities that those make. `logits` is [words, classes].
  [[nodiscard]] Prediction tagged(const at::Tensor& logits, const Classes& classes, std::int64_t top) const;

  struct Place {
    std::size_t byte = 0;
    std::int64_t character = 0;
  };

  std::vector<std::string> words;
  // Empty if the words were given as such.
  std::string text;
  std::vector<std::pair<Place, Place>> places;  ///< Where each word begins and ends.
};

}  // namespace dstrain::tasks::token_classify
