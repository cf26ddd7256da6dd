#include "data/labelled/readers.h"

#include <algorithm>

#include "base/error.h"
#include "data/labelled/conll.h"
#include "data/squad/synthetic.h"
#include "data/table/formats.h"
#include "data/table/table_reader.h"

namespace dstrain::data {
namespace {

/// A synthetic question's first word, such as "who".
std::string kind_of_question(const SquadQuestion& question) {
  return question.text.substr(0, question.text.find_first_of(" ?"));
}

/// A question and its story, with the answer tagged as of the question's kind.
LabelledExample tagged_story(const SquadQuestion& question, const std::string& story) {
  const std::string kind = kind_of_question(question);
  const std::string text = kind + " " + story;
  const std::string& answer = question.reference.answers.front();
  const std::size_t first = text.find(" " + answer) + 1;
  LabelledExample sentence;
  for (std::size_t begin = 0, end = 0; end < text.size(); begin = end + 1) {
    end = std::min(text.find(' ', begin), text.size());
    sentence.texts.push_back(text.substr(begin, end - begin));
    const bool is_answer = first <= begin && end <= first + answer.size();
    sentence.labels.push_back(is_answer ? (begin == first ? "B-" : "I-") + kind : "O");
  }
  return sentence;
}

template <class Make>
Reading read_synthetic_examples(Split split, const Make& make, const TakeExample& take) {
  const SquadCorpus corpus = synthetic_squad(split, std::nullopt);
  for (std::int64_t line = 0; const SquadQuestion& question : corpus.questions) {
    LabelledExample example = make(question, corpus.contexts[question.context]);
    example.place.line = ++line;
    take(std::move(example), 0);
  }
  return {};
}

LabelledExample text_in_row(const Row& row, const TextColumns& columns) {
  LabelledExample example{{row.text(columns.text)}, {row.label(columns.label)}, row.place()};
  if (example.labels.front().empty()) {
    row.refuse(
        columns.label,
        row.class_names(columns.label) == nullptr
            ? "has no label; give the row one, or remove it"
            : "has no label, which the hub writes as -1. If this is a test split, evaluate on the validation "
              "file or with data.eval_fraction; otherwise remove the row");
  }
  if (columns.text.given.empty() && !row.has(columns.text_pair) && row.has({"question"}) &&
      is_same_name(row.name_of(columns.text).value(), "sentence")) {
    row.refuse(columns.text,
               "has \"question\" beside it, as in QNLI. For pairs, set data.columns.text to question and "
               "data.columns.text_pair to sentence; for the sentence alone, set data.columns.text to it");
  }
  if (!columns.text_pair.given.empty() || row.has(columns.text_pair))
    example.texts.push_back(row.text(columns.text_pair));
  return example;
}

LabelledExample sentence_in_row(const Row& row, const WordColumns& columns) {
  LabelledExample sentence{row.texts(columns.tokens), row.labels(columns.tags), row.place()};
  if (sentence.labels.size() != sentence.texts.size()) {
    row.refuse(columns.tags, fmt::format("has {} tags for {} words; give every word one, such as O",
                                         sentence.labels.size(), sentence.texts.size()));
  }
  if (const auto empty = std::ranges::find(sentence.labels, ""); empty != sentence.labels.end())
    row.refuse(columns.tags, fmt::format("has no tag for word {}; give it one, such as O",
                                         empty - sentence.labels.begin() + 1));
  return sentence;
}

/// Reads a split's files one at a time.
class FileByFile {
 public:
  FileByFile(std::span<const DataFile> files, const TakeExample& take)
      : files_(files), take_(take), all_bytes_(static_cast<double>(total_size(files))) {}

  template <class ReadFile>
  Reading read(const ReadFile& read_file) && {
    for (; index_ < std::ssize(files_); ++index_) {
      read_file(*this, files_[index_].path);
      earlier_bytes_ += static_cast<double>(files_[index_].size);
    }
    return std::move(reading_);
  }

  /// The last of the `columns` has the labels.
  template <class FromRow>
  void read_table(const std::vector<Column>& columns, const FromRow& from_row) {
    TableReader reader(std::vector{files_[index_]}, columns);
    while (const std::optional<Row> row = reader.next()) {
      if (reading_.declared_classes.empty() && row->class_names(columns.back()) != nullptr)
        reading_.declared_classes = *row->class_names(columns.back());
      pass_on(from_row(*row), reader.progress() * static_cast<double>(files_[index_].size));
    }
    reading_.replacements.add(reader.replacements().count, index_, reader.replacements().first_line);
  }

  void read_conll(const WordColumns& columns) {
    ConllReader reader(files_[index_].path, columns.tokens, columns.tags);
    while (std::optional<LabelledExample> sentence = reader.next())
      pass_on(*std::move(sentence), static_cast<double>(reader.file().input().stored_offset()));
    reading_.replacements.add(reader.file().replacement_count(), index_,
                              reader.file().first_replacement_line());
  }

 private:
  void pass_on(LabelledExample example, double bytes) {
    example.place.file = index_;
    if (!example.texts.empty()) take_(std::move(example), (earlier_bytes_ + bytes) / all_bytes_);
  }

  std::span<const DataFile> files_;
  const TakeExample& take_;
  double all_bytes_;
  double earlier_bytes_ = 0;
  std::int64_t index_ = 0;
  Reading reading_;
};

bool may_hold_sentences(const fs::path& file, Split /*split*/) {
  return is_named_table(file) || is_named_conll(file) || extension_of(file) == ".txt";
}

std::string advice_for_missing_sentences(const fs::path& /*path*/, Split split) {
  return fmt::format("set {} to a CoNLL file or a table of tagged sentences, or a folder of them",
                     key_of(split));
}

std::string describe_lack_of_sentences(const fs::path& folder, Split split) {
  return fmt::format(
      "{}: the folder {} has no .conll, .iob, .bio or .txt file, and no table; name the file itself",
      key_of(split), folder.string());
}

}  // namespace

const DataFormat kSentenceFormat{.is_data = may_hold_sentences,
                                 .enters = [](const fs::path& /*folder*/) { return true; },
                                 .advice_for_missing = advice_for_missing_sentences,
                                 .describe_lack = describe_lack_of_sentences};

Reading read_labelled_texts(std::span<const DataFile> files, Split split, const TextColumns& columns,
                            const TakeExample& take) {
  const auto ask = [](const SquadQuestion& question, const std::string& story) {
    return LabelledExample{{question.text + " " + story}, {kind_of_question(question)}};
  };
  if (files.empty()) return read_synthetic_examples(split, ask, take);
  return FileByFile(files, take).read([&](FileByFile& reader, const fs::path& /*path*/) {
    reader.read_table({columns.text, columns.text_pair, columns.label},
                      [&](const Row& row) { return text_in_row(row, columns); });
  });
}

Reading read_tagged_sentences(std::span<const DataFile> files, Split split, const WordColumns& columns,
                              const TakeExample& take) {
  if (files.empty()) return read_synthetic_examples(split, tagged_story, take);
  return FileByFile(files, take).read([&](FileByFile& reader, const fs::path& path) {
    if (layout_of(path) != Layout::kTable) return reader.read_conll(columns);
    reader.read_table({columns.tokens, columns.tags},
                      [&](const Row& row) { return sentence_in_row(row, columns); });
  });
}

}  // namespace dstrain::data
