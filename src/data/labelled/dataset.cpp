#include "data/labelled/dataset.h"

#include <array>
#include <unordered_map>

#include "base/hash.h"
#include "data/parallel.h"
#include "data/progress_meter.h"
#include "data/table/table_reader.h"

namespace dstrain::data {
namespace {

/// Part of a cache's key. Raise it whenever any file gives other samples, through CoNLL's reader or the
/// encoder.
constexpr int kLabelledVersion = 1;

/// A sample's values are its ids, its labelled rows and their labels. The names are those of the labels, and
/// then the declared classes.
enum LabelledTable : std::uint8_t {
  kSampleValues,
  kExampleRecords,
  kSampleRecords,
  kNameBytes,
  kNameRecords,
  kLabelledTotals
};

struct NameRecord {
  std::int64_t bytes = 0;
  RowPlace first_use;
};

struct LabelledTotals {
  std::int64_t labels = 0;
  std::int64_t most_texts = 0;
  Replacements replacements;
};

std::string place_among(std::span<const DataFile> files, RowPlace place) {
  return files.empty() ? fmt::format("synthetic:{}", place.line)
                       : describe_place(files[place.file].path, place.line);
}

class LabelledWriter {
 public:
  LabelledWriter(std::span<const DataFile> files, const LabelledSpec& spec, std::int64_t most_examples,
                 CacheWriter& writer)
      : files_(files), spec_(spec), examples_left_(most_examples), writer_(writer) {}

  void write() && {
    ProgressMeter meter(fmt::format("tokenising {}", key_of(spec_.split)));
    const Reading reading = spec_.read(files_, spec_.split, [&](LabelledExample example, double progress) {
      add(std::move(example));
      meter.show(progress);
    });
    encode_waiting();
    if (examples_.empty())
      throw InputError("{}: {} has no examples; name files that have some", key_of(spec_.split),
                       files_.front().path.string());
    totals_.labels = std::ssize(names_);
    totals_.replacements = reading.replacements;
    for (const std::string& name : reading.declared_classes) add_name(name, {});
    writer_.end_table();
    writer_.write_tables(examples_, samples_, name_bytes_, names_, std::array{totals_});
  }

 private:
  void add_name(const std::string& name, RowPlace place) {
    name_bytes_ += name;
    names_.push_back({std::ssize(name), place});
  }

  void add(LabelledExample example) {
    constexpr std::size_t kBatchBytes = std::size_t{4} << 20U;
    for (std::size_t i = 0; i < example.labels.size(); ++i) {
      if (label_ids_.try_emplace(example.labels[i], static_cast<std::int32_t>(names_.size())).second)
        add_name(example.labels[i],
                 {example.place.file, example.lines.empty() ? example.place.line : example.lines[i]});
    }
    totals_.most_texts = std::max(totals_.most_texts, std::ssize(example.texts));
    if (examples_left_ == 0) return;
    --examples_left_;
    constexpr std::size_t kBytesOfAnyText = 64;
    for (const std::string& text : example.texts) waiting_bytes_ += kBytesOfAnyText + text.size();
    waiting_.push_back(std::move(example));
    if (waiting_bytes_ >= kBatchBytes) encode_waiting();
  }

  void encode_waiting() {
    std::vector<std::vector<LabelledSample>> encoded(waiting_.size());
    parallel_for(waiting_.size(), [&](std::size_t i) {
      try {
        encoded[i] = spec_.encoder.encode(waiting_[i].texts);
      } catch (const InputError& error) {
        throw InputError("{}: {}", place_among(files_, waiting_[i].place), error.what());
      }
    });
    for (std::size_t i = 0; i < waiting_.size(); ++i) store(waiting_[i], encoded[i]);
    waiting_.clear();
    waiting_bytes_ = 0;
  }

  void store(const LabelledExample& example, std::span<LabelledSample> samples) {
    LabelledDataset::ExampleRecord record{
        .first_sample = std::ssize(samples_), .sample_count = std::ssize(samples), .place = example.place};
    for (const std::string& text : example.texts)
      record.identity.group = group_of(text, record.identity.group);
    for (const std::string& label : example.labels) record.hash = hash_text(label, record.hash);
    if (spec_.encoder.kind() != SampleEncoder::Kind::kWords)
      record.identity.label = static_cast<std::int64_t>(record.hash);
    for (auto label = example.labels.begin(); LabelledSample& sample : samples) {
      samples_.push_back({std::ssize(examples_), value_count_, static_cast<std::int32_t>(sample.ids.size()),
                          static_cast<std::int32_t>(sample.rows.size()), sample.second_segment,
                          sample.is_cut ? 1 : 0});
      while (sample.labels.size() < sample.rows.size()) sample.labels.push_back(label_ids_.at(*label++));
      for (const std::vector<std::int32_t>* values : {&sample.ids, &sample.rows, &sample.labels}) {
        if (values != &sample.labels)
          record.hash = hash_bytes(std::as_bytes(std::span(*values)), record.hash + sample.second_segment);
        writer_.append(*values);
        value_count_ += std::ssize(*values);
      }
    }
    examples_.push_back(record);
  }

  std::span<const DataFile> files_;
  const LabelledSpec& spec_;
  std::int64_t examples_left_;
  CacheWriter& writer_;
  std::vector<LabelledExample> waiting_;
  std::size_t waiting_bytes_ = 0;
  std::unordered_map<std::string, std::int32_t> label_ids_;
  std::int64_t value_count_ = 0;
  std::vector<LabelledDataset::ExampleRecord> examples_;
  std::vector<LabelledDataset::SampleRecord> samples_;
  std::string name_bytes_;
  std::vector<NameRecord> names_;
  LabelledTotals totals_;
};

SplitCache open_labelled_cache(std::span<const DataFile> files, const LabelledSpec& spec,
                               const config::Data& options, const CacheRequest& request) {
  const std::int64_t most_examples = examples_to_read(options);
  std::string settings =
      fmt::format("{} {} {} {}", kLabelledVersion, kTableVersion, spec.encoder.fingerprint(), most_examples);
  for (const Column& column : spec.columns) settings += fmt::format(" {:?}", column.given);
  return {{"labelled", spec.split, files, settings}, options, request, [&](CacheWriter& writer) {
            LabelledWriter(files, spec, most_examples, writer).write();
          }};
}

}  // namespace

LabelledDataset::LabelledDataset(std::vector<DataFile> files, const LabelledSpec& spec,
                                 const config::Data& options, const CacheRequest& request)
    : files_(std::move(files)),
      cache_(open_labelled_cache(files_, spec, options, request)),
      examples_(cache_.read_all<ExampleRecord>(kExampleRecords)),
      samples_(cache_.read_all<SampleRecord>(kSampleRecords)) {
  const LabelledTotals totals = cache_.read_all<LabelledTotals>(kLabelledTotals).front();
  most_texts_ = totals.most_texts;
  const std::vector<char> bytes = cache_.read_all<char>(kNameBytes);
  for (auto next = bytes.begin(); const NameRecord& record : cache_.read_all<NameRecord>(kNameRecords)) {
    std::string name(next, next + record.bytes);
    next += record.bytes;
    if (std::ssize(labels_) < totals.labels) {
      labels_.push_back({std::move(name), record.first_use});
    } else {
      declared_classes_.push_back(std::move(name));
    }
  }
  totals.replacements.warn(key_of(spec.split), files_);
}

LabelledSample LabelledDataset::read(std::int64_t sample) const {
  const SampleRecord& record = samples_.at(sample);
  const std::vector<std::int32_t> values = cache_.read<std::int32_t>(
      kSampleValues, record.first_value, record.token_count + 2 * record.label_count);
  const auto rows = values.begin() + record.token_count;
  const auto labels = rows + record.label_count;
  return {{values.begin(), rows},
          record.second_segment,
          {rows, labels},
          {labels, values.end()},
          record.is_cut != 0};
}

std::string LabelledDataset::describe(RowPlace place) const { return place_among(files_, place); }

}  // namespace dstrain::data
