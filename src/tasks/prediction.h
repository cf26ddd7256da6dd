#pragma once

#include <functional>
#include <map>
#include <nlohmann/json.hpp>

#include "ops/packed_batch.h"
#include "tasks/input_rows.h"
#include "tasks/task.h"

/// What `Task::predict` is given and returns, and the steps that tasks share.
namespace dstrain::tasks {

/// What the user asks of `dstrain predict`.
struct Query {
  std::map<std::string, std::string> flags;  ///< Those of the task's `QueryFlag`s that were given.
  std::int64_t top = 1;                      ///< The most candidates in a list.
  std::string usage;                         ///< The task's.
  models::HubConfig::Values saved;           ///< The `Task::training_facts` of the model's run.
  std::int64_t batch_size = 1;               ///< The most samples to put through the model at once.

  /// The flag's value as valid UTF-8. Throws InputError, with the usage, if it was not given.
  [[nodiscard]] std::string text(const std::string& flag) const;
  [[nodiscard]] double number(const std::string& flag, double fallback) const;
  /// Throws InputError with the usage.
  [[noreturn]] void refuse() const;
};

inline const QueryFlag kTextFlag{
    .name = "--text",
    .help = "A text to continue, classify or tag, one with [MASK] to fill in, or a message to answer",
    .alias = "--prompt"};

/// Runs the model on inputs that are not from the job's data.
class Predictor {
 public:
  virtual ~Predictor() = default;

  /// The model's output, in fp32 on the host. With a `position` it is instead [1, padded vocabulary]: the
  /// logits at that row. `data` reaches the model as `Pass::data`, and `key_values` likewise.
  virtual at::Tensor run(const params::BatchShape& shape, std::span<const std::int32_t> inputs,
                         const at::Tensor& data, std::optional<std::int64_t> position,
                         params::KeyValueCache* key_values) = 0;
  /// [rows, padded vocabulary]: the logits at each of `rows`.
  virtual at::Tensor token_logits(const params::BatchShape& shape, std::span<const std::int32_t> inputs,
                                  std::span<const std::int32_t> rows) = 0;
  /// What to round a count of rows up to, so that a GPU's libraries meet few shapes.
  virtual std::int64_t row_multiple() = 0;
};

struct Candidate {
  std::string text;
  double probability = 0;
  std::int64_t id = -1;  ///< Of a token or a class.
};

struct Prediction {
  std::string text;                                ///< What is printed: an answer, a whole text or a label.
  std::vector<std::vector<Candidate>> candidates;  ///< What --top lists, each list with the likeliest first.
  nlohmann::ordered_json json;                     ///< What --json prints.
  bool is_truncated = false;                       ///< Whether the model saw only a part of the input.
};

/// `Predictor::run` on one sequence, in a shape that suits the task's `batching`.
at::Tensor run_sequence(Predictor& model, const Batching& batching,
                        const ops::PackedBatch::Sequence& sequence, std::optional<std::int64_t> position = {},
                        params::KeyValueCache* key_values = nullptr);

/// The shape of several sequences, laid out as in an evaluation pass: end to end if `batching` is ragged, and
/// otherwise each padded to the longest.
params::BatchShape packed_shape(Predictor& model, const Batching& batching,
                                std::span<const ops::PackedBatch::Sequence> sequences);

/// `Predictor::run` on several sequences, in that shape.
at::Tensor run_sequences(Predictor& model, const Batching& batching,
                         std::span<const ops::PackedBatch::Sequence> sequences);

/// A logit for each of the task's tokens, at one position of a text.
at::Tensor logits_at(Predictor& model, const Task& task, std::span<const std::int32_t> tokens,
                     std::int64_t position);

/// The `top` largest of `logits`, with their share of the softmax.
std::vector<Candidate> likeliest(const at::Tensor& logits, std::int64_t top,
                                 const std::function<std::string(std::int32_t)>& name_of);

nlohmann::ordered_json json_of(const std::vector<Candidate>& candidates);
/// As one line of valid UTF-8, though a token may end in the middle of a character.
std::string dump(const nlohmann::ordered_json& value);

}  // namespace dstrain::tasks
