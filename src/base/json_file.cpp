#include "base/json_file.h"

#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"

namespace dstrain {
namespace {

using nlohmann::json;

constexpr int kMaxDepth = 64;

/// Runs before the parser, which would spend a hundred bytes of memory on each opening bracket.
void refuse_deep_nesting(std::string_view text, std::string_view source) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size() && depth >= 0; ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\') ++i;
    } else if (c == ']' || c == '}') {
      --depth;
    } else if ((c == '[' || c == '{') && ++depth > kMaxDepth) {
      throw InputError("{}:{}: at byte {}, the JSON is nested deeper than the limit of {} levels", source,
                       line_at(text, i), i, kMaxDepth);
    }
  }
}

/// The parser's reason, without its error number, its position and its echo of a token of any length.
std::string_view reason_of(const json::exception& error) {
  std::string_view reason = error.what();
  reason = reason.substr(0, reason.find("; last read"));
  for (const std::string_view lead : {"] ", " - "}) {
    if (const std::size_t at = reason.find(lead); at != std::string_view::npos) {
      reason.remove_prefix(at + lead.size());
    }
  }
  return reason.substr(0, 200);
}

json parse_text(std::string_view text, std::string_view source, std::string_view advice) {
  if (text.find_first_not_of(" \t\r\n") == std::string_view::npos) {
    throw InputError("{}:1: the file is empty; {}", source, advice);
  }
  refuse_deep_nesting(text, source);
  try {
    return json::parse(text);
  } catch (const json::parse_error& error) {
    if (error.byte > text.size()) {
      throw InputError(
          "{}:{}: the file is truncated: its JSON breaks off at byte {}; fetch or write it again", source,
          line_at(text, text.size()), text.size());
    }
    const std::size_t offset = error.byte - 1;
    throw InputError("{}:{}: not valid JSON at byte {} ({}); {}", source, line_at(text, offset), offset,
                     reason_of(error), advice);
  } catch (const json::out_of_range& error) {
    throw InputError("{}: {}; {}", source, reason_of(error), advice);
  }
}

std::string describe(const json& value) {
  if (value.is_object()) return "an object";
  if (value.is_array()) return "a list";
  return value.is_string() ? "a string" : value.dump();
}

}  // namespace

struct JsonNode::Document {
  json root;
  std::string source;
  std::string advice;
};

JsonNode::JsonNode(std::shared_ptr<const Document> document, const json& value, std::string path)
    : document_(std::move(document)), value_(&value), path_(std::move(path)) {}

JsonNode JsonNode::parse(std::string_view text, std::string source, std::string advice) {
  json root = parse_text(text, source, advice);
  const auto document =
      std::make_shared<const Document>(Document{std::move(root), std::move(source), std::move(advice)});
  return {document, document->root, ""};
}

JsonNode JsonNode::at(std::string_view key) const {
  require(value_->is_object(), "an object");
  const auto found = value_->find(std::string(key));
  if (found == value_->end()) {
    throw InputError("{} is missing; {}", member(key, *value_).place(), document_->advice);
  }
  return member(key, *found);
}

std::optional<JsonNode> JsonNode::find(std::string_view key) const {
  require(value_->is_object(), "an object");
  const auto found = value_->find(std::string(key));
  if (found == value_->end() || found->is_null()) return std::nullopt;
  return member(key, *found);
}

std::vector<JsonNode> JsonNode::elements() const {
  require(value_->is_array(), "a list");
  std::vector<JsonNode> nodes;
  nodes.reserve(value_->size());
  for (const json& element : *value_) {
    nodes.push_back({document_, element, fmt::format("{}[{}]", path_, nodes.size())});
  }
  return nodes;
}

std::vector<std::pair<std::string, JsonNode>> JsonNode::members() const {
  require(value_->is_object(), "an object");
  std::vector<std::pair<std::string, JsonNode>> nodes;
  nodes.reserve(value_->size());
  for (const auto& [key, value] : value_->get_ref<const json::object_t&>()) {
    nodes.emplace_back(key, member(json_quote(key), value));
  }
  return nodes;
}

bool JsonNode::is_text() const { return value_->is_string(); }

bool JsonNode::is_list() const { return value_->is_array(); }

bool JsonNode::is_object() const { return value_->is_object(); }

const std::string& JsonNode::text() const {
  require(value_->is_string(), "a string");
  return value_->get_ref<const std::string&>();
}

std::string JsonNode::name() const { return value_->is_number() ? value_->dump() : text(); }

std::int64_t JsonNode::integer() const {
  // Exports from tables and annotation tools write 12 as "12" or 12.0.
  if (value_->is_string()) {
    const char* const end = text().data() + text().size();
    std::int32_t spelt = 0;
    if (const auto [stop, error] = std::from_chars(text().data(), end, spelt);
        error == std::errc() && stop == end) {
      return spelt;
    }
  }
  constexpr double kLargestExact = 0x1p53;
  const double number = value_->is_number() ? value_->get<double>() : NAN;
  require(std::abs(number) <= kLargestExact && number == std::floor(number), "a whole number");
  return static_cast<std::int64_t>(number);
}

bool JsonNode::boolean() const {
  require(value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

bool JsonNode::flag(std::string_view key, bool otherwise) const {
  const std::optional<JsonNode> value = find(key);
  return value ? value->boolean() : otherwise;
}

std::string JsonNode::place() const {
  return fmt::format("{}: {}", document_->source, path_.empty() ? "the top level" : path_);
}

JsonNode JsonNode::member(std::string_view key, const json& value) const {
  return {document_, value, fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", key)};
}

void JsonNode::require(bool satisfied, std::string_view needed) const {
  if (satisfied) return;
  throw InputError("{} is {}, where {} is needed; {}", place(), describe(*value_), needed, document_->advice);
}

std::string json_quote(std::string_view text) {
  return json(text).dump(-1, ' ', false, json::error_handler_t::replace);
}

}  // namespace dstrain
