#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "data/squad/reader.h"

/// Questions as their files give them, before their answers are located. The readers throw InputError with
/// the place.
namespace dstrain::data {

struct GivenAnswer {
  std::string text;
  std::optional<std::int64_t> start;  ///< Only in training data.
};

struct GivenQuestion {
  std::string id;
  std::string text;
  std::int64_t context = 0;  ///< Index into `GivenQuestions::contexts`.
  std::vector<GivenAnswer> answers;
  std::optional<bool> is_impossible;
  bool version_2 = false;
  std::string place;
  bool is_row = false;  ///< Whether the place is a table's, and not a path in JSON.
};

struct GivenQuestions {
  std::vector<std::string> contexts;
  std::vector<GivenQuestion> questions;
};

/// Adds the questions of SQuAD's own JSON: articles of paragraphs. Without a `split` they are only to be
/// answered, and need neither answers nor ids.
void read_articles(SquadFile file, std::optional<Split> split, GivenQuestions& given);

/// Whether `file` is a table with a question in each row, as on the hub. A .json file may be either.
bool has_question_rows(const SquadFile& file, const SquadColumns& columns);
void read_question_rows(const fs::path& file, const SquadColumns& columns, Split split,
                        GivenQuestions& given);

}  // namespace dstrain::data
