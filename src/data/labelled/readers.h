#pragma once

#include <functional>
#include <span>

#include "data/labelled/example.h"
#include "data/table/replacements.h"

/// Read the examples of a split's files, or synthetic ones if there are none. They throw InputError, with the
/// place.
namespace dstrain::data {

/// Tables and CoNLL files.
extern const DataFormat kSentenceFormat;

/// What is known of the files once they have been read.
struct Reading {
  std::vector<std::string> declared_classes;  ///< In their metadata.
  Replacements replacements;
};

/// `progress` is the share of the files that has been read.
using TakeExample = std::function<void(LabelledExample example, double progress)>;

struct TextColumns {
  Column text;
  Column text_pair;  ///< A row may lack it, unless it is given.
  Column label;

  bool operator==(const TextColumns&) const = default;
};

struct WordColumns {
  Column tokens;
  Column tags;

  bool operator==(const WordColumns&) const = default;
};

Reading read_labelled_texts(std::span<const DataFile> files, Split split, const TextColumns& columns,
                            const TakeExample& take);
Reading read_tagged_sentences(std::span<const DataFile> files, Split split, const WordColumns& columns,
                              const TakeExample& take);

}  // namespace dstrain::data
