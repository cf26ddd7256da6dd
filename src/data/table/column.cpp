#include "data/table/column.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "jinja/text.h"

namespace dstrain::data {

std::vector<std::string_view> Column::names() const {
  constexpr std::pair<std::string_view, std::string_view> kUsualNames[] = {
      {"text", "sentence1"},        {"text", "premise"},        {"text", "question1"},
      {"text", "sentence"},         {"text_pair", "sentence2"}, {"text_pair", "hypothesis"},
      {"text_pair", "question2"},   {"label", "labels"},        {"tokens", "words"},
      {"tags", "ner_tags"},         {"tags", "labels"},         {"messages", "conversations"},
      {"messages", "conversation"}, {"answers", "answer"},      {"answers", "answers.text"},
      {"answers", "answer_text"}};
  if (!given.empty()) return {given};
  std::vector<std::string_view> names{key};
  for (const auto& [of, name] : kUsualNames) {
    if (of == key) names.push_back(name);
  }
  return names;
}

bool Column::is_called(std::string_view name) const {
  return std::ranges::any_of(names(), [&](std::string_view own) { return is_same_name(own, name); });
}

std::string_view trimmed(std::string_view text) { return jinja::stripped(text, jinja::Ends::kBoth); }

bool is_same_name(std::string_view one, std::string_view other) {
  one = trimmed(one);
  other = trimmed(other);
  return one.size() == other.size() && ascii_lower(one) == ascii_lower(other);
}

}  // namespace dstrain::data
