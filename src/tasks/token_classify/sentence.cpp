#include "tasks/token_classify/sentence.h"

#include <fmt/ranges.h>

#include "tasks/token_classify/entities.h"
#include "tokenizer/characters.h"

namespace dstrain::tasks::token_classify {
namespace {

nlohmann::ordered_json json_of_entity(const Entity& entity, const Sentence& sentence,
                                      std::span<const double> probabilities) {
  const std::size_t count = entity.end - entity.first;
  double sum = 0;
  for (const double probability : probabilities.subspan(entity.first, count)) sum += probability;
  nlohmann::ordered_json json = {
      {"label", entity.type},
      {"text", fmt::format("{}", fmt::join(std::span(sentence.words).subspan(entity.first, count), " "))},
      {"probability", sum / static_cast<double>(count)},
      {"first_word", entity.first},
      {"last_word", entity.end - 1}};
  if (sentence.places.empty()) return json;
  const Sentence::Place begin = sentence.places[entity.first].first;
  const Sentence::Place end = sentence.places[entity.end - 1].second;
  json["text"] = sentence.text.substr(begin.byte, end.byte - begin.byte);
  json["start"] = begin.character;
  json["end"] = end.character;
  return json;
}

}  // namespace

Sentence Sentence::of_text(std::string text) {
  using tokenizer::CharacterClass;
  Sentence sentence{.text = std::move(text)};
  bool is_in_word = false;
  for (Place end; end.byte < sentence.text.size();) {
    const Place begin = end;
    const CodePoint c = next_code_point(sentence.text, end.byte);
    ++end.character;
    const bool stands_alone =
        belongs_to(CharacterClass::kPunctuation, c) || belongs_to(CharacterClass::kIdeograph, c);
    if (!tokenizer::is_space(c)) {
      if (!is_in_word || stands_alone) sentence.places.emplace_back(begin, end);
      sentence.places.back().second = end;
    }
    is_in_word = !tokenizer::is_space(c) && !stands_alone;
  }
  for (const auto& [begin, end] : sentence.places)
    sentence.words.push_back(sentence.text.substr(begin.byte, end.byte - begin.byte));
  return sentence;
}

Prediction Sentence::tagged(const at::Tensor& logits, const Classes& classes, std::int64_t top) const {
  using nlohmann::ordered_json;
  Prediction prediction{
      .json = {{"tokens", words}, {"tags", ordered_json::array()}, {"entities", ordered_json::array()}}};
  std::vector<std::int32_t> tags;
  std::vector<double> probabilities;
  for (std::int64_t word = 0; word < std::ssize(words); ++word) {
    const std::vector<Candidate>& candidates = prediction.candidates.emplace_back(
        likeliest(logits[word], top, [&](std::int32_t id) { return classes.names().at(id); }));
    tags.push_back(static_cast<std::int32_t>(candidates.front().id));
    probabilities.push_back(candidates.front().probability);
    prediction.json["tags"].push_back(candidates.front().text);
    prediction.text += fmt::format("{}{}\t{}", word == 0 ? "" : "\n", words[word], candidates.front().text);
    if (top > 1) prediction.json["candidates"].push_back(json_of(candidates));
  }
  for (const Entity& entity : entities_of(tags, classes))
    prediction.json["entities"].push_back(json_of_entity(entity, *this, probabilities));
  return prediction;
}

}  // namespace dstrain::tasks::token_classify
