#include "report/confusion.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/json_file.h"

namespace dstrain::report {

nlohmann::json read_confusion(const fs::path& file) {
  constexpr std::size_t kMostMistakes = 20'000;
  constexpr std::int64_t kLargestCount = std::int64_t{1} << 32U;
  using Cell = std::array<std::int64_t, 3>;

  const JsonNode root = JsonNode::read(file, R"(It should hold "labels" and "cells")");
  std::vector<std::string> labels;
  for (const JsonNode& label : root.at("labels").elements()) labels.push_back(label.text());
  std::vector<std::int64_t> totals(labels.size());
  std::vector<std::int64_t> right(labels.size());
  std::vector<Cell> mistakes;
  for (const JsonNode& cell : root.at("cells").elements()) {
    const std::vector<JsonNode> numbers = cell.elements();
    cell.require(numbers.size() == std::tuple_size_v<Cell>, "a list of two classes and a count");
    const std::int64_t actual = numbers[0].integer_in(0, std::ssize(labels) - 1);
    const std::int64_t predicted = numbers[1].integer_in(0, std::ssize(labels) - 1);
    const std::int64_t count = numbers[2].integer_in(0, kLargestCount);
    totals[actual] += count;
    if (actual == predicted) right[actual] += count;
    if (actual != predicted && count > 0) mistakes.push_back({actual, predicted, count});
  }
  std::ranges::stable_sort(mistakes, std::greater(), [](const Cell& cell) { return cell.back(); });
  mistakes.resize(std::min(mistakes.size(), kMostMistakes));
  return {{"labels", labels}, {"totals", totals}, {"right", right}, {"mistakes", mistakes}};
}

}  // namespace dstrain::report
