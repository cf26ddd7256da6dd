#include "tasks/class_scores.h"

#include <algorithm>
#include <cmath>

namespace dstrain::tasks {

ClassOutcome outcome_of(std::int64_t index, std::int32_t label, std::span<const float> logits) {
  const auto highest = std::ranges::max_element(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - *highest);
  return {index, label, static_cast<std::int32_t>(highest - logits.begin()),
          std::log(sum) + *highest - logits[label]};
}

Evaluation score_classes(std::vector<ClassOutcome> outcomes, const Classes& classes) {
  struct Counts {
    double right = 0;
    double uses = 0;  ///< As a label, and as a guess.
  };
  std::ranges::sort(outcomes, {}, &ClassOutcome::index);
  std::map<std::int32_t, Counts> of_class;
  double loss = 0;
  for (const ClassOutcome& outcome : outcomes) {
    loss += outcome.loss;
    of_class[outcome.label].right += outcome.guess == outcome.label ? 1 : 0;
    ++of_class[outcome.label].uses;
    ++of_class[outcome.guess].uses;
  }
  double right = 0;
  double f1 = 0;
  for (const auto& [id, counts] : of_class) {
    right += counts.right;
    f1 += 2 * counts.right / counts.uses;
  }
  const auto count = static_cast<double>(outcomes.size());
  return {std::ssize(outcomes),
          {{"loss", loss / count},
           {"accuracy", 100 * right / count},
           {"macro_f1", 100 * f1 / static_cast<double>(of_class.size())}},
          confusion_of(outcomes, classes)};
}

std::string confusion_of(std::span<const ClassOutcome> outcomes, const Classes& classes) {
  std::map<std::pair<std::int32_t, std::int32_t>, std::int64_t> counts;
  for (const ClassOutcome& outcome : outcomes) ++counts[{outcome.label, outcome.guess}];
  auto cells = nlohmann::ordered_json::array();
  for (const auto& [cell, count] : counts) cells.push_back({cell.first, cell.second, count});
  const nlohmann::ordered_json matrix = {{"labels", classes.names()}, {"cells", cells}};
  return matrix.dump() + "\n";
}

Prediction class_prediction(const at::Tensor& logits, const Classes& classes, std::int64_t top) {
  const std::vector<Candidate> labels = likeliest(logits.narrow(0, 0, classes.size()), top,
                                                  [&](std::int32_t id) { return classes.names().at(id); });
  return {labels.front().text, {labels}, {{"label", labels.front().text}, {"candidates", json_of(labels)}}};
}

}  // namespace dstrain::tasks
