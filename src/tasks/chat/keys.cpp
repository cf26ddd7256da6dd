#include "tasks/chat/keys.h"

#include <ctime>

#include "data/chat/options.h"
#include "models/heads.h"
#include "tasks/columns.h"
#include "tasks/max_length.h"

namespace dstrain::tasks::chat {
namespace {

// clang-format off
void declare(config::KeyTable& t) {
  const config::Rule text = config::rules::text();
  declare_max_length(t);
  t.experiment("chat_template", text, "", "A Jinja file, in place of the tokenizer's own chat template").also_called("chat_template_path");
  t.experiment("chat_date", text, "2024-07-26", "The day that a chat template takes for today, so that the samples are the same on every day");
  declare_columns(t, "messages prompt completion");
}
// clang-format on

std::chrono::year_month_day read_date(config::Values& values) {
  constexpr std::string_view kPath = "data.chat_date";
  const std::string& text = values.take(kPath).text;
  std::tm parts{};
  const char* end = strptime(text.c_str(), "%Y-%m-%d", &parts);
  const std::chrono::year_month_day date =
      std::chrono::year(parts.tm_year + 1900) / (parts.tm_mon + 1) / parts.tm_mday;
  if (end == nullptr || *end != '\0' || text.find('-') != 4 || !date.ok())
    values.refuse(kPath, "which is no date. Write the year, the month and the day, as in 2025-01-31.");
  return date;
}

config::Options read(config::Values& values, const config::Model& model) {
  data::ChatOptions options{.max_length = read_max_length(values, model),
                            .columns = {read_column(values, "messages"), read_column(values, "prompt"),
                                        read_column(values, "completion")},
                            .date = read_date(values)};
  if (const config::Node& file = values.take("data.chat_template"); file.is(config::Node::Kind::kText))
    options.template_file = file.text;
  return config::Options::of(options);
}

}  // namespace

config::TaskSchema schema() {
  return {.name = "chat",
          .head = models::heads::kNextToken,
          .reads_text = true,
          .declare = declare,
          .read = read,
          .recipe = R"({"data": {"train": "chats.jsonl", "eval": false}})"};
}

}  // namespace dstrain::tasks::chat
