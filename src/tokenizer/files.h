#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "base/json_file.h"

namespace dstrain::tokenizer {

/// A tokenizer's files, in memory. What a run saves is then what it read, whatever becomes of the folder.
class Files {
 public:
  using Contents = std::map<std::string, std::string, std::less<>>;

  /// Reads those that `folder` has. Throws InputError.
  explicit Files(fs::path folder);
  /// `folder` is for messages.
  Files(fs::path folder, Contents contents) : folder_(std::move(folder)), contents_(std::move(contents)) {}

  [[nodiscard]] const fs::path& folder() const { return folder_; }
  [[nodiscard]] std::string path_of(std::string_view name) const { return (folder_ / name).string(); }
  [[nodiscard]] bool has(std::string_view name) const { return contents_.contains(name); }

  // These throw InputError for a file that is not text, or not JSON.
  /// The file exists.
  [[nodiscard]] std::string text(std::string_view name) const;
  /// None if the file is absent.
  [[nodiscard]] std::optional<JsonNode> json(std::string_view name) const;
  /// Without the white space at their ends. The file exists, and may have any line endings.
  [[nodiscard]] std::vector<std::string> lines(std::string_view name) const;

  /// The model's config.json, which may name the tokenizer's class. It is not one of the files.
  [[nodiscard]] const std::optional<JsonNode>& model_config() const { return model_config_; }

  /// The same files, except that tokenizer_config.json has the members of `settings`.
  [[nodiscard]] Files with_settings(const nlohmann::json& settings) const;
  /// Writes each file byte for byte.
  void save(const fs::path& folder) const;

 private:
  fs::path folder_;
  Contents contents_;
  std::optional<JsonNode> model_config_;
};

}  // namespace dstrain::tokenizer
