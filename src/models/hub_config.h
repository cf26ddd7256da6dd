#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/files.h"

namespace dstrain::models {

/// The config.json that comes with Hugging Face weights. The getters read its plain values and the first of
/// its "architectures". They throw InputError, naming the file and the key, for a value of the wrong kind or
/// a missing one that has no fallback.
class HubConfig {
 public:
  using Value = std::variant<std::int64_t, double, std::string, bool>;
  using Values = std::map<std::string, Value>;

  explicit HubConfig(fs::path file);

  [[nodiscard]] const fs::path& file() const { return file_; }
  /// Its plain values.
  [[nodiscard]] const Values& values() const { return values_; }
  [[nodiscard]] std::int64_t size(const std::string& key, std::optional<std::int64_t> fallback = {}) const;
  [[nodiscard]] double number(const std::string& key, double fallback) const;
  /// From 0 to below 1.
  [[nodiscard]] double fraction(const std::string& key, double fallback) const;
  [[nodiscard]] std::string text(const std::string& key, const std::string& fallback) const;
  [[nodiscard]] bool flag(const std::string& key, bool fallback) const;
  /// How many classes the weights' head has.
  [[nodiscard]] std::int64_t label_count() const;
  /// Refuses weights whose `key` is present and not `only`.
  void require(const std::string& key, const Value& only) const;

  /// What a config.json is to say, for Transformers' class `architecture`.
  struct Draft {
    std::string architecture;
    Values values;
    Values fallbacks;                   ///< For keys that the weights' config.json lacks.
    std::vector<std::string> outdated;  ///< Keys of that file that are not true of this model.

    /// Every other key of `weights` passes through unchanged.
    [[nodiscard]] std::string text(const std::optional<HubConfig>& weights) const;
  };

 private:
  fs::path file_;
  std::string text_;
  Values values_;
};

}  // namespace dstrain::models
