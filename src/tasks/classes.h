#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "config/values.h"

/// data.labels, and the rule that decides a run's classes. The tasks that classify share them.
namespace dstrain::tasks {

inline constexpr std::int64_t kMaxClasses = 30'000;

void declare_labels(config::KeyTable& keys);
/// Empty if the key is left out.
std::vector<std::string> read_labels(config::Values& values);

/// The labels that a split's files have.
struct FoundLabels {
  struct Label {
    std::string name;
    std::string place;  ///< Of its first use, for messages: "test.csv:17".
  };

  std::vector<Label> used;            ///< Each one once.
  std::vector<std::string> declared;  ///< The classes that the files' metadata lists, in order, if any.
};

/// The classes of a model's head, in order.
class Classes {
 public:
  Classes() = default;
  /// They are those `given` in data.labels; else those of the `weights`, if they cover the `training` labels;
  /// else those that the training files declare; else those that they use, sorted. `training` is null where
  /// no training data is read, and there may then be no class. Throws InputError for one class, or too many.
  Classes(const std::vector<std::string>& given, const std::vector<std::string>& weights,
          const FoundLabels* training);

  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  [[nodiscard]] std::int64_t size() const { return std::ssize(names_); }
  /// The class of each of `labels.used`. Where all of those are whole numbers and no name is, they count the
  /// classes from 0, unless the order is only that of sorting. Throws InputError, with its place, for a label
  /// that is no class.
  [[nodiscard]] std::vector<std::int32_t> ids_of(const FoundLabels& labels) const;
  /// Whether they are the training labels, of which nothing else gave a list.
  [[nodiscard]] bool are_sorted_labels() const { return source_ == Source::kTrainingData; }
  /// Throws InputError if there is none.
  void require_any() const;

  /// A hash of the names, for a task's fingerprint.
  [[nodiscard]] std::uint64_t fingerprint() const;
  /// A line for the log.
  [[nodiscard]] std::string describe() const;

 private:
  enum class Source : std::uint8_t { kGiven, kWeights, kMetadata, kTrainingData };

  [[nodiscard]] std::string_view origin() const;

  std::vector<std::string> names_;
  std::map<std::string, std::int32_t, std::less<>> ids_;
  Source source_ = Source::kGiven;
};

/// For a message.
std::string quote_label(std::string_view name);

/// Whether a head that was trained for the classes `saved` serves for those `wanted`. They must be the same.
/// A head with only Transformers' placeholders for names also serves for as many that `are_given` in
/// data.labels, or are the numbers from 0.
bool is_head_for(std::span<const std::string> saved, std::span<const std::string> wanted, bool are_given);

}  // namespace dstrain::tasks
