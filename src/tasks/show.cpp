#include "tasks/show.h"

#include "base/error.h"
#include "base/unicode.h"
#include "models/heads.h"
#include "ops/packed_batch.h"

namespace dstrain::tasks {
namespace {

bool carries_loss(const ops::PackedBatch& batch, std::string_view head, std::int32_t row) {
  const std::int32_t* targets = batch.field(ops::PackedBatch::kTargets);
  if (head == models::heads::kNextToken) return row > 0 && targets[row - 1] >= 0;
  if (head != models::heads::kSpan) return targets[row] >= 0;
  return batch.labels()[0] <= row && row <= batch.labels()[1];
}

/// Valid UTF-8, with Unicode's pictures in place of the control characters that a terminal would act on.
std::string printable(std::string_view bytes) {
  constexpr CodePoint kControlPictures = 0x2400;
  std::string text;
  for (std::size_t at = 0; at < bytes.size();) {
    const CodePoint c = next_code_point(bytes, at);
    append_code_point(text, c < ' ' && c != '\n' && c != '\t' ? kControlPictures + c : c);
  }
  return text;
}

}  // namespace

std::string show_sample(const Task& task, std::string_view head, std::int64_t index) {
  const std::vector<std::string> classes = task.class_names();
  if (task.tokenizer() == nullptr)
    throw InputError("--show prints tokens, and this task's samples are not text. Leave it out");
  const std::int32_t rows = task.token_count(Split::kTrain, index);
  const params::BatchShape shape{.rows = rows, .samples = 1, .length = rows, .ragged = true};
  const at::Tensor inputs = at::zeros({task.input_size(shape)}, at::kInt);
  task.write_inputs({.step = 1, .samples = {{index}}, .shape = shape},
                    std::span(inputs.data_ptr<std::int32_t>(), inputs.numel()));
  const ops::PackedBatch batch({.shape = shape, .inputs = inputs});

  std::string text;
  std::int64_t marked = 0;
  bool is_open = false;
  for (std::int32_t row = 0; row < rows; ++row) {
    const bool has_loss = carries_loss(batch, head, row);
    if (std::exchange(is_open, has_loss) != has_loss) text += has_loss ? "⟦" : "⟧";
    text += task.tokenizer()->text_of(batch.field(ops::PackedBatch::kTokens)[row]);
    if (has_loss && !classes.empty()) {
      text += fmt::format(" → {}⟧", classes.at(batch.field(ops::PackedBatch::kTargets)[row]));
      is_open = false;
    }
    marked += static_cast<int>(has_loss);
  }
  return printable(fmt::format("--- {}: {} tokens, ⟦{} with loss⟧\n{}{}\n", task.sample_name(index), rows,
                               marked, text, is_open ? "⟧" : ""));
}

}  // namespace dstrain::tasks
