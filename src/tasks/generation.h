#pragma once

#include <functional>

#include "tasks/prediction.h"

/// Continuing a text, token by token.
namespace dstrain::tasks {

inline QueryFlag numeric_setting(const char* name, const char* help, QueryFlag::Type type, double min,
                                 double max) {
  return {.name = name, .help = help, .type = type, .min = min, .max = max, .is_setting = true};
}

inline const QueryFlag kMaxNewTokensFlag = numeric_setting(
    "--max-new-tokens", "The most tokens to add to a text", QueryFlag::Type::kWhole, 1, 1 << 16);
inline const QueryFlag kTemperatureFlag = numeric_setting(
    "--temperature", "0 takes the likeliest token; more draws one", QueryFlag::Type::kReal, 0, 100);
inline const QueryFlag kTopPFlag =
    numeric_setting("--top-p", "Draw from the likeliest tokens that have this share of the probability",
                    QueryFlag::Type::kReal, 0, 1);
inline const QueryFlag kSeedFlag = numeric_setting("--seed", "Seeds the draws, in place of train.seed",
                                                   QueryFlag::Type::kWhole, 0, 0xffffffff);

struct Continuation {
  tokenizer::Ids added;
  std::vector<Candidate> first_candidates;
  bool is_truncated = false;  ///< Whether the text was longer than the model reads.

  [[nodiscard]] Prediction with_text(const std::string& text) const;
};

struct Generation {
  std::uint64_t seed = 0;        ///< In place of --seed.
  std::int64_t row = 0;          ///< Of --input, which has its own draws. 0 for a text on the command line.
  std::int64_t usual_count = 0;  ///< In place of --max-new-tokens.
  /// Whether the text ends before this token, which then is not added. It is asked once for each.
  std::function<bool(std::int32_t)> ends_at;
};

/// Continues `ids`, which are not empty. Each new token sees as many before it as a sample of the task may
/// have.
Continuation generate(tokenizer::Ids ids, const Generation& generation, const Query& query, const Task& task,
                      Predictor& model);

}  // namespace dstrain::tasks
