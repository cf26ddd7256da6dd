#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/files.h"
#include "base/json_file.h"

namespace dstrain::models {

/// The config.json that comes with Hugging Face weights. A key may be a path into nested objects and lists,
/// such as "rope_scaling.factor" or "architectures.0". A null counts as absent. The getters throw InputError,
/// naming the file and the key, for a value of the wrong kind or a missing one that has no fallback.
class HubConfig {
 public:
  using Value = std::variant<std::int64_t, double, std::string, bool>;
  using Values = std::map<std::string, Value>;

  explicit HubConfig(fs::path file);

  [[nodiscard]] const fs::path& file() const { return file_; }
  /// A value of any kind, objects and lists included.
  [[nodiscard]] std::optional<JsonNode> find(std::string_view key) const;
  /// Whether a key at the top is there and null, for the few to which that means something.
  [[nodiscard]] bool is_null(const std::string& key) const;
  /// All that can bear on what the model computes, by key. Of the names of classes, only the first
  /// architecture and the number of labels do. Settings for generation do not.
  [[nodiscard]] Values values() const;
  /// The class in Transformers that saved the weights, or "".
  [[nodiscard]] std::string architecture() const {
    const std::optional<JsonNode> names = find("architectures");
    return names && names->is_text() ? names->text() : text("architectures.0", "");
  }
  [[nodiscard]] std::int64_t size(const std::string& key, std::optional<std::int64_t> fallback = {}) const;
  /// The same, but it may be 0.
  [[nodiscard]] std::int64_t count(const std::string& key, std::int64_t fallback) const;
  [[nodiscard]] double number(const std::string& key, double fallback) const;
  /// From 0 to below 1.
  [[nodiscard]] double fraction(const std::string& key, double fallback) const;
  [[nodiscard]] std::string text(const std::string& key, const std::string& fallback) const;
  [[nodiscard]] bool flag(const std::string& key, bool fallback) const;
  /// How many classes the weights' head has.
  [[nodiscard]] std::int64_t label_count() const;
  /// The names of those, in order. Empty if nothing says that the weights classify.
  [[nodiscard]] std::vector<std::string> class_names() const;
  /// Refuses weights whose `key` is present and not `only`.
  void require(const std::string& key, const Value& only) const;

  /// What a config.json is to say, for Transformers' class `architecture`.
  struct Draft {
    std::string architecture;
    Values values;
    Values fallbacks;                   ///< For keys that the weights' config.json lacks.
    std::vector<std::string> outdated;  ///< Keys of that file that are not true of this model.
    std::map<std::string, Values> objects;
    std::vector<std::string> nulls;
    std::map<std::string, std::vector<std::int64_t>> lists;
    std::vector<std::string> classes;  ///< If there are any, they replace "id2label" and "label2id".

    /// Every other key of `weights` passes through unchanged.
    [[nodiscard]] std::string text(const std::optional<HubConfig>& weights) const;
  };

 private:
  fs::path file_;
  JsonNode document_;
};

/// What Transformers calls classes that have no names: "LABEL_0" and so on.
std::vector<std::string> placeholder_classes(std::int64_t count);

}  // namespace dstrain::models
