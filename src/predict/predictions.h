#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/framing.h"
#include "predict/predictor.h"

/// What each task's model can be asked. Texts are UTF-8. Each list of candidates has at most `top`, the
/// likeliest first.
namespace dstrain::predict {

struct Candidate {
  std::string text;
  double probability = 0;
  std::int64_t id = -1;  ///< Of a token or a class.
};

struct Prediction {
  std::string text;  ///< The answer, the whole text or the label.
  /// For the answer, the first new token or the label, or a list for each [MASK].
  std::vector<std::vector<Candidate>> candidates;
  std::vector<std::int32_t> new_tokens;
  double no_answer_probability = 0;
};

/// Reads a long context in windows, and answers as evaluation does. No two candidates begin at one place.
/// Where the model `may_abstain` and finds no answer likelier, the text is empty.
Prediction answer(Predictor& model, const data::Tokenizer& tokenizer, const config::Data& options,
                  const std::string& question, const std::string& context, bool may_abstain,
                  std::int64_t top);

/// Each [MASK] sees the window of tokens around it, with the other masks unfilled.
Prediction fill_masks(Predictor& model, const data::Tokenizer& tokenizer, const config::Data& options,
                      const std::string& text, std::int64_t top);

struct Generation {
  std::int64_t max_new_tokens = 0;
  double temperature = 0;  ///< 0 takes the likeliest token.
  std::uint64_t seed = 0;
};

/// Each new token sees the window of tokens before it. Stops at the end of a document.
Prediction continue_text(Predictor& model, const data::Tokenizer& tokenizer, const config::Data& options,
                         const std::string& text, const Generation& generation, std::int64_t top);

/// Looks at the image's central square, scaled to the model's size.
Prediction label(Predictor& model, const at::Tensor& image, std::int64_t top);

}  // namespace dstrain::predict
