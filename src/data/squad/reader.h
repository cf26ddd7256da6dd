#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "config/config.h"
#include "data/splits/data_file.h"
#include "data/squad/score.h"
#include "data/squad/window_options.h"

/// Reads and checks SQuAD's JSON files, and tables of questions.
namespace dstrain::data {

/// Bytes [begin, end) of a text.
struct TextRange {
  std::int32_t begin = 0;
  std::int32_t end = 0;

  bool operator==(const TextRange&) const = default;
};

struct Location {
  TextRange range;
  bool as_stated = false;     ///< It is at `start`, and was not searched for.
  bool by_line_ends = false;  ///< It was found only with CRLF taken for LF, or LF for CRLF.
};

/// Finds `answer` at code point `start` of `context`, with its line ends counted as one character or as two.
/// Failing that, finds the only occurrence that `start` can mean. None if no place is sure.
std::optional<Location> locate_answer(std::string_view context, std::string_view answer,
                                      std::optional<std::int64_t> start);

struct SquadQuestion {
  Reference reference;
  std::string text;
  std::int64_t context = 0;         ///< Index into `SquadCorpus::contexts`.
  std::optional<TextRange> answer;  ///< The span to learn. None if unanswerable, and in evaluation data.
};

/// Questions in the order of their files. Evaluation data keeps every question. Training data lacks those
/// that cannot be learnt from, and `warnings` counts them.
struct SquadCorpus {
  std::vector<std::string> contexts;
  std::vector<SquadQuestion> questions;
  std::vector<std::string> warnings;
  /// Whether an answer has its place only because line ends were counted in another way than the context's.
  bool recounted_line_ends = false;
};

/// A data file, inflated but not yet decoded or parsed.
struct SquadFile {
  fs::path path;
  std::string bytes;
};

/// A folder's .json files, or if it has none its other tables.
extern const DataFormat kSquadFormat;

/// Throws InputError, which says what a file is if it is an archive.
std::vector<SquadFile> read_squad_files(std::span<const DataFile> files);

/// Checks all of `files`, and keeps the questions that data.eval_fraction and data.max_examples leave to
/// `split`. No files stand for the synthetic task. Throws InputError with the file and the place.
SquadCorpus parse_squad(std::vector<SquadFile> files, Split split, const config::Data& options,
                        const SquadColumns& columns = {});

/// Scores a predictions file against data.eval, with no tokenizer or cache. Warns of questions that it
/// leaves out, and throws InputError if that is all of them.
SquadScore score_predictions_file(const fs::path& path, const config::Config& config,
                                  const SquadColumns& columns = {});

}  // namespace dstrain::data
