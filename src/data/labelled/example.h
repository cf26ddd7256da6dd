#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/table/row.h"

namespace dstrain::data {

/// A row of a table, or a sentence of a CoNLL file, as it was read.
struct LabelledExample {
  std::vector<std::string> texts;   ///< A text or a pair, or else a sentence's words.
  std::vector<std::string> labels;  ///< One for the text or the pair, or else one for each word.
  RowPlace place;
  std::vector<std::int64_t> lines;  ///< Of the words, if each has its own.
};

}  // namespace dstrain::data
