#include "tasks/generation.h"

#include <ATen/CPUGeneratorImpl.h>

#include "base/hash.h"
#include "base/log.h"

namespace dstrain::tasks {
namespace {

/// The logits of the token after a text that grows by one token from call to call.
class NextLogits {
 public:
  /// The text has at most `longest` tokens in any call.
  NextLogits(Predictor& model, const Task& task, std::int64_t longest)
      : model_(model), task_(task), cache_{.capacity = std::min(longest, task.batching().length)} {}

  at::Tensor operator()(std::span<const std::int32_t> ids) {
    // Once the window slides, every token in it has another position, and the cache is of no use.
    if (std::ssize(ids) > cache_.capacity)
      return logits_at(model_, task_, ids.last(cache_.capacity), cache_.capacity - 1);
    cache_.length = std::ssize(ids);
    cache_.next_layer = 0;
    return (cache_.layers.empty() ? run_all(ids) : run_last(ids))[0].narrow(0, 0, task_.vocabulary_size());
  }

 private:
  at::Tensor run_all(std::span<const std::int32_t> ids) {
    const ops::PackedBatch::Sequence sequence{
        .tokens = ids, .second_segment = static_cast<std::int32_t>(ids.size()), .sample = 0};
    return run_sequence(model_, task_.batching(), sequence, std::ssize(ids) - 1, &cache_);
  }

  at::Tensor run_last(std::span<const std::int32_t> ids) {
    const params::BatchShape shape{.rows = 1, .samples = 1, .length = cache_.capacity, .ragged = true};
    const ops::PackedBatch::Sequence sequence{.tokens = ids.last(1),
                                              .second_segment = 1,
                                              .sample = 0,
                                              .first_position = static_cast<std::int32_t>(ids.size() - 1)};
    std::vector<std::int32_t> inputs(ops::PackedBatch::buffer_size(shape));
    ops::PackedBatch::write(shape, std::span(&sequence, 1), inputs);
    return model_.run(shape, inputs, {}, 0, &cache_);
  }

  Predictor& model_;
  const Task& task_;
  params::KeyValueCache cache_;
};

/// Draws a token from the fewest likeliest ones whose probabilities add up to `top_p`.
std::int32_t draw(const at::Tensor& logits, double temperature, double top_p,
                  const at::Generator& generator) {
  at::Tensor probabilities = ((logits - logits.max()) / temperature).softmax(0);
  if (top_p < 1) {
    const auto [sorted, ids] = probabilities.sort(/*stable=*/true, /*dim=*/0, /*descending=*/true);
    const auto kept = std::min(sorted.cumsum(0).lt(top_p).sum().item<std::int64_t>() + 1, ids.numel());
    probabilities.index_fill_(0, ids.slice(0, kept), 0);
  }
  return probabilities.multinomial(1, false, generator).item<std::int32_t>();
}

at::Generator generator_for(const Generation& generation, const Query& query) {
  const std::uint64_t seed = query.flags.contains(kSeedFlag.name)
                                 ? static_cast<std::uint64_t>(query.number(kSeedFlag.name, 0))
                                 : generation.seed;
  return at::detail::createCPUGenerator(
      generation.row == 0 ? seed : hash_bytes(std::as_bytes(std::span(&generation.row, 1)), seed));
}

}  // namespace

Prediction Continuation::with_text(const std::string& text) const {
  return {text,
          {first_candidates},
          {{"text", text}, {"new_tokens", added}, {"candidates", json_of(first_candidates)}},
          is_truncated};
}

Continuation generate(tokenizer::Ids ids, const Generation& generation, const Query& query, const Task& task,
                      Predictor& model) {
  const auto most = static_cast<std::size_t>(
      query.number(kMaxNewTokensFlag.name, static_cast<double>(generation.usual_count)));
  const double temperature =
      query.number(kTemperatureFlag.name, query.flags.contains(kTopPFlag.name) ? 1 : 0);
  const double top_p = query.number(kTopPFlag.name, 1);
  const std::int64_t window = task.batching().length;
  Continuation result{.is_truncated = std::ssize(ids) > window};
  if (result.is_truncated && generation.row == 0)
    log::warn("the text has {} tokens, of which the last {} are read (data.max_length)", ids.size(), window);

  const at::Generator generator = generator_for(generation, query);
  NextLogits next_logits(model, task, static_cast<std::int64_t>(ids.size() + most - 1));
  while (result.added.size() < most) {
    const at::Tensor logits = next_logits(ids).to(at::kDouble);
    if (result.added.empty())
      result.first_candidates =
          likeliest(logits, query.top, [&](std::int32_t id) { return task.tokenizer()->text_of(id); });
    const std::int32_t id =
        temperature == 0 ? logits.argmax().item<std::int32_t>() : draw(logits, temperature, top_p, generator);
    if (generation.ends_at(id)) break;
    ids.push_back(id);
    result.added.push_back(id);
  }
  return result;
}

}  // namespace dstrain::tasks
