#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>

#include "base/files.h"

namespace dstrain::models {

/// The plain values in the config.json that comes with Hugging Face weights, and the first of its
/// "architectures". A getter throws InputError,
/// naming the file and the key, for a value of the wrong kind or a missing one that has no fallback.
class HubConfig {
 public:
  using Value = std::variant<std::int64_t, double, std::string, bool>;
  using Values = std::map<std::string, Value>;

  explicit HubConfig(fs::path file);

  [[nodiscard]] const fs::path& file() const { return file_; }
  [[nodiscard]] std::int64_t size(const std::string& key, std::optional<std::int64_t> fallback = {}) const;
  [[nodiscard]] double number(const std::string& key, double fallback) const;
  [[nodiscard]] std::string text(const std::string& key, const std::string& fallback) const;
  [[nodiscard]] bool flag(const std::string& key, bool fallback) const;
  /// Refuses weights whose `key` is present and not `only`.
  void require(const std::string& key, const Value& only) const;

  /// What a config.json is to say, for Transformers' class `architecture`.
  struct Draft {
    std::string architecture;
    Values values;

    [[nodiscard]] std::string text() const;
  };

 private:
  fs::path file_;
  Values values_;
};

}  // namespace dstrain::models
