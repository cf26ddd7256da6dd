#include "tasks/mlm/fill.h"

#include <algorithm>

#include "base/error.h"

namespace dstrain::tasks::mlm {
namespace {

/// A sample that masks are predicted from.
struct MaskedWindow {
  tokenizer::Ids ids;
  std::vector<std::int32_t> positions;
};

/// Puts windows through the model in batches, and keeps the candidates of their masks in order.
class MaskBatcher {
 public:
  MaskBatcher(const Query& query, Predictor& model, const Task& task)
      : query_(query), model_(model), task_(task) {}

  /// Masks that follow each other in one window share it.
  void add(tokenizer::Ids ids, std::int64_t position) {
    constexpr std::int64_t kMostMasks = 256;  // Each has a logit for every token.
    const bool is_new = windows_.empty() || windows_.back().ids != ids;
    if (masks_ == kMostMasks || (is_new && std::ssize(windows_) == query_.batch_size)) run();
    if (is_new || windows_.empty()) windows_.push_back({std::move(ids)});
    windows_.back().positions.push_back(static_cast<std::int32_t>(position));
    ++masks_;
  }

  std::vector<std::vector<Candidate>> finish() && {
    run();
    return std::move(candidates_);
  }

 private:
  void run() {
    std::vector<ops::PackedBatch::Sequence> sequences;
    std::vector<std::int32_t> rows;
    std::int32_t first_row = 0;
    for (const MaskedWindow& window : windows_) {
      const auto length = static_cast<std::int32_t>(window.ids.size());
      sequences.push_back({.tokens = window.ids, .second_segment = length, .sample = 0});
      for (const std::int32_t position : window.positions) rows.push_back(first_row + position);
      first_row += length;
    }
    const params::BatchShape shape = packed_shape(model_, task_.batching(), sequences);
    std::vector<std::int32_t> inputs(ops::PackedBatch::buffer_size(shape));
    ops::PackedBatch::write(shape, sequences, inputs);
    const auto name_of = [&](std::int32_t id) { return std::string(task_.tokenizer()->token_of(id)); };
    for (const at::Tensor& logits : model_.token_logits(shape, inputs, rows).unbind())
      candidates_.push_back(likeliest(logits.narrow(0, 0, task_.vocabulary_size()), query_.top, name_of));
    windows_.clear();
    masks_ = 0;
  }

  const Query& query_;
  Predictor& model_;
  const Task& task_;
  std::vector<MaskedWindow> windows_;
  std::int64_t masks_ = 0;
  std::vector<std::vector<Candidate>> candidates_;
};

/// Adds the windows of the row's masks to `batcher`, and returns those tokens.
std::vector<tokenizer::Token> add_masks(const InputRow& row, const Task& task, const data::Template& frame,
                                        MaskBatcher& batcher) {
  const std::vector<tokenizer::Token> tokens = task.tokenizer()->encode(row.text("text"));
  const std::int64_t width =
      std::min<std::int64_t>(std::ssize(tokens), task.batching().length - frame.size());
  const std::int32_t mask = task.tokenizer()->id_of(tokenizer::Role::kMask).value();
  std::vector<tokenizer::Token> masks;
  for (std::int64_t place = 0; place < std::ssize(tokens); ++place) {
    if (tokens[place].id != mask) continue;
    const std::int64_t first = std::clamp<std::int64_t>(place - width / 2, 0, std::ssize(tokens) - width);
    tokenizer::Ids ids = frame.before;
    std::ranges::transform(std::span(tokens).subspan(first, width), std::back_inserter(ids),
                           &tokenizer::Token::id);
    std::ranges::copy(frame.after, std::back_inserter(ids));
    batcher.add(std::move(ids), std::ssize(frame.before) + place - first);
    masks.push_back(tokens[place]);
  }
  if (masks.empty())
    throw InputError("this model fills in masked words, and {} has none. Write {} for each", row.place,
                     task.tokenizer()->token_of(mask));
  return masks;
}

Prediction filled(const std::string& text, std::span<const tokenizer::Token> masks,
                  std::span<const std::vector<Candidate>> candidates, const tokenizer::Tokenizer& tokenizer) {
  Prediction prediction{.candidates = {candidates.begin(), candidates.end()}, .json = {{"text", ""}}};
  std::size_t copied = 0;
  for (std::size_t i = 0; i < masks.size(); ++i) {
    prediction.json["masks"].push_back(json_of(candidates[i]));
    // The mask token may have taken the space before it.
    const std::size_t begin = text.find_first_not_of(" \t\r\n", masks[i].begin);
    prediction.text += text.substr(copied, begin - copied);
    const std::string word = tokenizer.text_of(static_cast<std::int32_t>(candidates[i].front().id));
    if (!word.starts_with(' '))
      prediction.text.erase(prediction.text.find_last_not_of(' ') + 1);  // It continues a word.
    prediction.text += word.substr(word.starts_with(' ') ? 1 : 0);
    copied = masks[i].end;
  }
  prediction.text += text.substr(copied);
  prediction.json["text"] = prediction.text;
  return prediction;
}

}  // namespace

std::vector<Prediction> fill_masks(std::span<const InputRow> rows, const Query& query, Predictor& model,
                                   const Task& task, const data::Template& frame) {
  MaskBatcher batcher(query, model, task);
  std::vector<std::vector<tokenizer::Token>> masks;
  for (const InputRow& row : rows) masks.push_back(add_masks(row, task, frame, batcher));
  const std::vector<std::vector<Candidate>> candidates = std::move(batcher).finish();
  std::span rest(candidates);
  std::vector<Prediction> predictions;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    predictions.push_back(
        filled(rows[i].text("text"), masks[i], rest.first(masks[i].size()), *task.tokenizer()));
    rest = rest.subspan(masks[i].size());
  }
  return predictions;
}

}  // namespace dstrain::tasks::mlm
