#include "tasks/prediction.h"

#include <cmath>

#include "base/error.h"
#include "base/text.h"

namespace dstrain::tasks {

std::string Query::text(const std::string& flag) const {
  if (!flags.contains(flag)) refuse();
  return decode_text(flags.at(flag), flag);
}

double Query::number(const std::string& flag, double fallback) const {
  const double value = flags.contains(flag) ? std::strtod(flags.at(flag).c_str(), nullptr) : fallback;
  if (std::isnan(value)) throw InputError("{} is not a number", flag);
  return value;
}

void Query::refuse() const { throw InputError("this model {}, and no other input", usage); }

InputFormat Task::input_format() const { return {}; }

std::vector<Prediction> Task::predict_rows(std::span<const InputRow> /*rows*/, const Query& query,
                                           Predictor& /*model*/) const {
  query.refuse();
}

at::Tensor run_sequence(Predictor& model, const Batching& batching,
                        const ops::PackedBatch::Sequence& sequence, std::optional<std::int64_t> position,
                        params::KeyValueCache* key_values) {
  const std::int64_t rows =
      std::min(batching.length, kernels::round_up(std::ssize(sequence.tokens), model.row_multiple()));
  const params::BatchShape shape{.rows = rows, .samples = 1, .length = rows, .ragged = batching.ragged};
  std::vector<std::int32_t> inputs(ops::PackedBatch::buffer_size(shape));
  ops::PackedBatch::write(shape, std::span(&sequence, 1), inputs);
  return model.run(shape, inputs, {}, position, key_values);
}

params::BatchShape packed_shape(Predictor& model, const Batching& batching,
                                std::span<const ops::PackedBatch::Sequence> sequences) {
  std::int64_t tokens = 0;
  std::int64_t longest = 0;
  for (const ops::PackedBatch::Sequence& sequence : sequences) {
    tokens += std::ssize(sequence.tokens);
    longest = std::max(longest, std::ssize(sequence.tokens));
  }
  const std::int64_t length = std::min(batching.length, kernels::round_up(longest, model.row_multiple()));
  return {.rows = batching.ragged ? kernels::round_up(tokens, model.row_multiple())
                                  : length * std::ssize(sequences),
          .samples = std::ssize(sequences),
          .length = length,
          .ragged = batching.ragged};
}

at::Tensor run_sequences(Predictor& model, const Batching& batching,
                         std::span<const ops::PackedBatch::Sequence> sequences) {
  const params::BatchShape shape = packed_shape(model, batching, sequences);
  std::vector<std::int32_t> inputs(ops::PackedBatch::buffer_size(shape));
  ops::PackedBatch::write(shape, sequences, inputs);
  return model.run(shape, inputs, {}, std::nullopt, nullptr);
}

at::Tensor logits_at(Predictor& model, const Task& task, std::span<const std::int32_t> tokens,
                     std::int64_t position) {
  const ops::PackedBatch::Sequence sequence{
      .tokens = tokens, .second_segment = static_cast<std::int32_t>(tokens.size()), .sample = 0};
  return run_sequence(model, task.batching(), sequence, position)[0].narrow(0, 0, task.vocabulary_size());
}

std::vector<Candidate> likeliest(const at::Tensor& logits, std::int64_t top,
                                 const std::function<std::string(std::int32_t)>& name_of) {
  const auto [probabilities, ids] =
      logits.to(at::kDouble).softmax(0).sort(/*stable=*/true, /*dim=*/0, /*descending=*/true);
  std::vector<Candidate> candidates(std::min(top, logits.numel()));
  for (std::int64_t i = 0; i < std::ssize(candidates); ++i) {
    const auto id = ids[i].item<std::int32_t>();
    candidates[i] = {name_of(id), probabilities[i].item<double>(), id};
  }
  return candidates;
}

nlohmann::ordered_json json_of(const std::vector<Candidate>& candidates) {
  auto list = nlohmann::ordered_json::array();
  for (const Candidate& candidate : candidates) {
    list.push_back({{"text", candidate.text}, {"probability", candidate.probability}});
    if (candidate.id >= 0) list.back()["id"] = candidate.id;
  }
  return list;
}

std::string dump(const nlohmann::ordered_json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace dstrain::tasks
