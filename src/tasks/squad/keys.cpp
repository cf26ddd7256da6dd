#include "tasks/squad/keys.h"

#include <fmt/format.h>

#include "data/squad/window_options.h"
#include "models/heads.h"
#include "tasks/columns.h"
#include "tasks/max_length.h"

namespace dstrain::tasks::squad {
namespace {

// clang-format off
void declare(config::KeyTable& t) {
  declare_max_length(t);
  const config::Rule length = config::rules::whole(1, config::rules::kMaxLength);
  t.experiment("doc_stride", length, "128", "Step between the windows of a long context (not their overlap)").saved_with_model("data.max_length");
  t.experiment("max_query_length", length, "64", "Tokens of a question that are kept; at most max_length - 4").saved_with_model("data.max_length");
  t.honoured("max_answer_length", length, "30", "Tokens in the longest predicted answer").saved_with_model("data.max_length");
  declare_columns(t, "question context answers");
}
// clang-format on

config::Options read(config::Values& values, const config::Model& model) {
  constexpr std::string_view kQuery = "data.max_query_length";
  // A window holds [CLS], two [SEP] and at least one token of context beside the question.
  constexpr std::int64_t kTokensBesideQuestion = 4;
  const std::int64_t length = read_max_length(values, model);
  const data::WindowOptions options{
      .max_length = length,
      .doc_stride = values.take("data.doc_stride").integer(),
      .max_query_length = take_at_most(values, kQuery, length / 2, "half of data.max_length"),
      .max_answer_length = values.take("data.max_answer_length").integer()};
  if (const std::int64_t longest = length - kTokensBesideQuestion;
      options.max_query_length > longest && !values.is_refused("data.max_length")) {
    values.refuse(kQuery,
                  fmt::format("which leaves no room for context in {}. Use {} or less, or longer samples.",
                              values.cite("data.max_length"), longest));
  }
  if (values.decisions().at("data.max_length").value.is_auto() && values.given(kQuery) == nullptr)
    values.defer(kQuery, fmt::format("{}, or half of data.max_length", options.max_query_length));
  return config::Options::of(data::SquadOptions{
      options,
      {read_column(values, "question"), read_column(values, "context"), read_column(values, "answers")}});
}

}  // namespace

config::TaskSchema schema() {
  return {.name = "squad",
          .head = models::heads::kSpan,
          .reads_text = true,
          .declare = declare,
          .read = read,
          .scores = {{"f1"}, {"exact_match"}}};
}

}  // namespace dstrain::tasks::squad
