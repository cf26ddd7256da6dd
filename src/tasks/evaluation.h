#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace dstrain::tasks {

struct Evaluation {
  std::int64_t count = 0;                              ///< Of whatever the task scores: for SQuAD, questions.
  std::vector<std::pair<std::string, double>> scores;  ///< Under the names that the JSON outputs use.
  std::string confusion;  ///< The text of confusion.json, if the task has classes.
};

}  // namespace dstrain::tasks
