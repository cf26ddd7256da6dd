#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/files.h"
#include "config/catalog.h"
#include "data/cache/cache.h"
#include "data/split.h"
#include "data/splits/data_file.h"
#include "models/hub_config.h"
#include "models/image_input.h"
#include "params/block.h"
#include "tasks/evaluation.h"
#include "tokenizer/tokenizer.h"

namespace dstrain::tasks {

using data::Split;

class Predictor;
struct InputFormat;
struct InputRow;
struct Prediction;
struct Query;

struct Sample {
  std::int64_t index = 0;  ///< In its data set.
  std::int32_t place = 0;  ///< In its global batch.
};

/// This rank's part of one pass. It may hold no samples: the rank still joins every collective.
struct MicroBatch {
  Split split = Split::kTrain;
  std::int64_t step = 0;  ///< From 1. 0 in evaluation and in the warm-up.
  std::vector<Sample> samples;
  params::BatchShape shape;
};

/// How a task's samples form micro-batches.
struct Batching {
  std::int64_t length = 1;  ///< The most tokens that a sample has. An image counts as one.
  /// Ragged samples lie end to end, and are assigned so that ranks get similar numbers of tokens. Others are
  /// padded to `length`, and a micro-batch is a consecutive run of the step's samples.
  bool ragged = false;
  /// Where the head looks only at labelled rows, a sample has at most this share of them, and one more.
  double labelled_share = 0;
  /// Whether a training micro-batch lists only about as many rows as its samples' `label_count`.
  bool counts_labels = false;
};

/// A task with its data open. It turns samples into the model's inputs, and the model's outputs into a score
/// or a prediction.
class Task {
 public:
  virtual ~Task() = default;

  /// The tokenizer's tokens, or the classes of the images.
  [[nodiscard]] virtual std::int64_t vocabulary_size() const = 0;
  /// The names of the classes, in order, if it classifies. They go into the model's config.json.
  [[nodiscard]] virtual std::vector<std::string> class_names() const { return {}; }
  /// Null for text.
  [[nodiscard]] virtual const models::ImageInput* image_input() const { return nullptr; }
  /// Null for images.
  [[nodiscard]] virtual const tokenizer::Tokenizer* tokenizer() const { return nullptr; }
  [[nodiscard]] virtual Batching batching() const = 0;
  /// A hash of the samples, wherever they were read from.
  [[nodiscard]] virtual std::uint64_t fingerprint(Split split) const = 0;
  /// What version 0.1.0 may have recorded in place of that for the training data, in a run whose checkpoint
  /// or model is `saved`. Empty if its readers made other texts of these files. Throws InputError.
  [[nodiscard]] virtual std::vector<std::uint64_t> first_release_fingerprints(
      const fs::path& /*saved*/) const {
    return {};
  }
  /// Lines for the log about the data and its cache.
  [[nodiscard]] virtual std::vector<std::string> describe() const = 0;

  /// 0 for a split that was not opened.
  [[nodiscard]] virtual std::int64_t sample_count(Split split) const = 0;
  [[nodiscard]] virtual std::int32_t token_count(Split split, std::int64_t index) const = 0;
  /// How many terms a training sample adds to the loss, which is their mean over the global batch.
  [[nodiscard]] virtual std::int64_t label_count(std::int64_t index) const = 0;
  /// How a user would find a training sample in the data.
  [[nodiscard]] virtual std::string sample_name(std::int64_t index) const = 0;

  /// The size of the input buffer for a micro-batch of this shape, in 32-bit values.
  [[nodiscard]] virtual std::int64_t input_size(const params::BatchShape& shape) const = 0;
  virtual void write_inputs(const MicroBatch& batch, std::span<std::int32_t> buffer) const = 0;
  /// Data, on the host, that is copied to the device once and reaches the model as `Pass::data`.
  [[nodiscard]] virtual at::Tensor resident_data(Split /*split*/) const { return {}; }

  /// Reduces the model's `output` (on the host) for an evaluation pass to records, which travel between ranks
  /// as bytes. See `to_bytes`.
  [[nodiscard]] virtual std::string reduce(const MicroBatch& batch, const at::Tensor& output) const = 0;
  /// Scores the records of all passes, joined in any order. Writes the predictions into `folder`, if given.
  [[nodiscard]] virtual Evaluation score(std::string_view records,
                                         const std::optional<fs::path>& folder) const = 0;
  /// A number that differs when the task's keys would score the same outputs differently.
  [[nodiscard]] virtual std::int64_t scoring_fingerprint() const { return 0; }

  /// Answers `dstrain predict`. It checks the query before it first runs the model, which loads the weights.
  [[nodiscard]] virtual Prediction predict(const Query& query, Predictor& model) const = 0;
  /// What `dstrain predict --input` reads. By default, nothing.
  [[nodiscard]] virtual InputFormat input_format() const;
  /// Answers a batch of that input: a prediction for each row, whose `json` becomes a line of the output,
  /// after the row's number and id. There are 1 to `Query::batch_size` rows, and a batch has the same ones at
  /// any rank count. Throws InputError, with the place, for a row that cannot be answered.
  [[nodiscard]] virtual std::vector<Prediction> predict_rows(std::span<const InputRow> rows,
                                                             const Query& query, Predictor& model) const;
  /// The special tokens that the task puts between a sample's texts, and that pretraining may not have seen.
  [[nodiscard]] virtual std::vector<std::int32_t> markup_tokens() const { return {}; }
  /// What `predict` needs to know of the training data. The model's config.json keeps it: see `Query::saved`.
  [[nodiscard]] virtual models::HubConfig::Values training_facts() const { return {}; }
  /// The names and contents of files that go in the model's folder, over any of the tokenizer's.
  [[nodiscard]] virtual std::vector<std::pair<std::string, std::string>> model_files() const { return {}; }
  /// A token at which the trained model's output ends, for its generation_config.json.
  [[nodiscard]] virtual std::optional<std::int32_t> stop_token() const { return std::nullopt; }
};

struct TaskRequest {
  std::optional<fs::path> tokenizer;  ///< None for the synthetic data's own.
  bool with_training_data = true;
  data::CacheRequest cache;
  std::vector<std::string> weights_classes;  ///< Those of the weights' head, if it is of the task's kind.
  bool is_for_decoder = false;               ///< Whether a token of the model sees only those before it.
};

/// An option of `dstrain predict` that a task takes. Tasks may share one.
struct QueryFlag {
  enum class Type : std::uint8_t { kText, kFile, kWhole, kReal };

  std::string name;  ///< Such as "--text".
  std::string help;
  Type type = Type::kText;
  double min = 0;  ///< Of a number.
  double max = 0;
  std::string alias;
  bool is_setting = false;  ///< Whether it says how to answer, and so applies to every row of --input.
};

/// All that the rest of dstrain knows of the task in one folder.
struct TaskKind {
  config::TaskSchema schema;  ///< Its name, head and keys.
  /// Reads the data, and builds its cache if need be. Throws InputError.
  std::unique_ptr<Task> (*open)(const config::Config& config, const TaskRequest& request) = nullptr;
  const data::DataFormat* format = nullptr;  ///< Of its files. Null if it reads none.
  std::vector<QueryFlag> flags;
  std::string usage;  ///< Completes "this model": "labels images. Give it --image".
  /// Scores a file of predictions against data.eval. Null if the task writes none.
  Evaluation (*score_file)(const fs::path& predictions, const config::Config& config) = nullptr;
};

/// Every task of registry.cpp. Of those that use one head, the first is the default.
std::span<const TaskKind> kinds();

/// Plain records as the bytes that `Task::reduce` returns, and back.
template <class Record>
std::string to_bytes(const std::vector<Record>& records) {
  return {reinterpret_cast<const char*>(records.data()), records.size() * sizeof(Record)};
}

template <class Record>
std::vector<Record> from_bytes(std::string_view bytes) {
  std::vector<Record> records(bytes.size() / sizeof(Record));
  bytes.copy(reinterpret_cast<char*>(records.data()), bytes.size());
  return records;
}

// Parts of the lines of `Task::describe`.
constexpr std::string_view title_of(Split split) {
  return split == Split::kTrain ? "training data" : "evaluation data";
}

inline std::string describe_cache(const data::CacheStatus& cache) {
  return cache.file.empty() ? ""
                            : fmt::format(", {} {}", cache.built ? "cached as" : "from", cache.file.string());
}

}  // namespace dstrain::tasks
