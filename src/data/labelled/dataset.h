#pragma once

#include <optional>

#include "data/cache/split_cache.h"
#include "data/labelled/encoding.h"
#include "data/labelled/readers.h"
#include "data/splits/hold_out.h"

namespace dstrain::data {

/// All that decides the samples, besides the files.
struct LabelledSpec {
  Split split = Split::kTrain;
  const SampleEncoder& encoder;
  std::vector<Column> columns;
  std::function<Reading(std::span<const DataFile> files, Split split, const TakeExample& take)> read;
};

/// The tokenised examples of a split's files, which are read from their cache as they are needed.
///
/// A sample's labels count those that the files have, and not a run's classes, so that one cache serves any.
/// All labels are read even under data.max_examples, since files are often sorted by class.
class LabelledDataset {
 public:
  struct ExampleRecord {
    Example identity;
    std::uint64_t hash = 0;  ///< Of its tokens and the names of its labels.
    std::int64_t first_sample = 0;
    std::int64_t sample_count = 0;
    RowPlace place;
  };
  struct SampleRecord {
    std::int64_t example = 0;
    std::int64_t first_value = 0;
    std::int32_t token_count = 0;
    std::int32_t label_count = 0;
    std::int32_t second_segment = 0;
    std::int32_t is_cut = 0;
  };
  struct Label {
    std::string name;
    RowPlace first_use;
  };

  /// Throws InputError, also if there is no example.
  LabelledDataset(std::vector<DataFile> files, const LabelledSpec& spec, const config::Data& options,
                  const CacheRequest& request);

  [[nodiscard]] std::span<const ExampleRecord> examples() const { return examples_; }
  [[nodiscard]] std::span<const SampleRecord> samples() const { return samples_; }
  [[nodiscard]] LabelledSample read(std::int64_t sample) const;
  /// In the order of their first use.
  [[nodiscard]] std::span<const Label> labels() const { return labels_; }
  [[nodiscard]] const std::vector<std::string>& declared_classes() const { return declared_classes_; }
  /// The most texts that an example has: 2 for pairs, or the words of the longest sentence.
  [[nodiscard]] std::int64_t most_texts() const { return most_texts_; }
  [[nodiscard]] std::string describe(RowPlace place) const;
  [[nodiscard]] const CacheStatus& cache() const { return cache_.status(); }

 private:
  std::vector<DataFile> files_;
  SplitCache cache_;
  std::vector<ExampleRecord> examples_;
  std::vector<SampleRecord> samples_;
  std::vector<Label> labels_;
  std::vector<std::string> declared_classes_;
  std::int64_t most_texts_ = 0;
};

}  // namespace dstrain::data
