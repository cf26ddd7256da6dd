#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace dstrain {

/// A value in a JSON file that knows its place. Asking it for what it is not throws InputError, such as
/// "train.json: data[3].paragraphs is a string, where a list is needed".
class JsonNode {
 public:
  /// Throws InputError, with `source`, the line and the byte, if `text` is empty, cut short, not JSON or
  /// nested too deeply. `advice` says what the file should hold, and ends the errors about its shape.
  static JsonNode parse(std::string_view text, std::string source, std::string advice);

  [[nodiscard]] JsonNode at(std::string_view key) const;
  /// None if the key is absent or null.
  [[nodiscard]] std::optional<JsonNode> find(std::string_view key) const;
  [[nodiscard]] std::vector<JsonNode> elements() const;
  [[nodiscard]] std::vector<std::pair<std::string, JsonNode>> members() const;

  [[nodiscard]] bool is_text() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] bool is_object() const;

  [[nodiscard]] const std::string& text() const;
  /// A string as it is, or a number as JSON writes it.
  [[nodiscard]] std::string name() const;
  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] bool boolean() const;
  /// The member `key` of an object, or `otherwise` if it is absent or null.
  [[nodiscard]] bool flag(std::string_view key, bool otherwise) const;

  /// "train.json: data[3].paragraphs".
  [[nodiscard]] std::string place() const;

 private:
  struct Document;

  JsonNode(std::shared_ptr<const Document> document, const nlohmann::json& value, std::string path);
  [[nodiscard]] JsonNode member(std::string_view key, const nlohmann::json& value) const;
  void require(bool satisfied, std::string_view needed) const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_;
  std::string path_;
};

/// `text` as a JSON string, quotes included.
std::string json_quote(std::string_view text);

}  // namespace dstrain
