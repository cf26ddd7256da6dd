#include "models/hub_config.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace dstrain::models {
namespace {

using Json = nlohmann::json;

constexpr std::int64_t kMaxFileBytes = 4 << 20;
constexpr std::int64_t kMaxSize = std::int64_t{1} << 30;

Json to_json(const HubConfig::Value& value) {
  return std::visit([](const auto& held) { return Json(held); }, value);
}

void flatten(const Json& value, const std::string& key, HubConfig::Values& values) {
  if (value.is_number_integer()) values[key] = value.get<std::int64_t>();
  if (value.is_number_float()) values[key] = value.get<double>();
  if (value.is_string()) values[key] = value.get<std::string>();
  if (value.is_boolean()) values[key] = value.get<bool>();
  if (!value.is_structured()) return;
  for (const auto& member : value.items()) flatten(member.value(), key + "." + member.key(), values);
}

/// The value of `key`, which must be `valid`, or `fallback` if it is absent.
template <class T, class Valid>
T checked(const HubConfig& hub, const std::string& key, const std::optional<T>& fallback, const Valid& valid,
          std::string_view wanted) {
  const std::optional<JsonNode> node = hub.find(key);
  if (!node && fallback) return *fallback;
  if (!node || !valid(node->value()))
    throw InputError("{}: \"{}\" must be {}", hub.file().string(), key, wanted);
  return node->value().get<T>();
}

}  // namespace

HubConfig::HubConfig(fs::path file)
    : file_(std::move(file)),
      document_(JsonNode::parse(read_text_file(file_, kMaxFileBytes), file_.string(),
                                "it must be the config.json that Transformers wrote for the weights")) {
  if (!document_.is_object()) throw InputError("{}: the file must hold one JSON object", file_.string());
}

std::optional<JsonNode> HubConfig::find(std::string_view key) const {
  std::optional<JsonNode> node = document_;
  for (std::size_t start = 0; node && start <= key.size();) {
    const std::string_view part = key.substr(start, key.find('.', start) - start);
    start += part.size() + 1;
    std::size_t index = 0;
    const bool is_number = std::from_chars(part.data(), part.data() + part.size(), index).ec == std::errc();
    if (is_number && !node->is_object()) {
      const std::vector<JsonNode> list = node->elements();
      node =
          index < list.size() && !list[index].value().is_null() ? std::optional(list[index]) : std::nullopt;
    } else {
      node = node->find(part);
    }
  }
  return node;
}

bool HubConfig::is_null(const std::string& key) const {
  return document_.value().contains(key) && !find(key);
}

HubConfig::Values HubConfig::values() const {
  Values values;
  for (const auto& [key, node] : document_.members()) {
    const Json& value = node.value();
    if (key == "architectures" && value.is_array()) {
      if (!value.empty()) flatten(value[0], key, values);
    } else if (key == "id2label" && value.is_object()) {
      values[key] = static_cast<std::int64_t>(value.size());
    } else if (key != "label2id" && key != "task_specific_params") {
      flatten(value, key, values);
    }
  }
  return values;
}

std::int64_t HubConfig::size(const std::string& key, std::optional<std::int64_t> fallback) const {
  const auto valid = [](const Json& value) {
    return value.is_number_integer() && value >= 1 && value <= kMaxSize;
  };
  return checked(*this, key, fallback, valid, fmt::format("a whole number from 1 to {}", kMaxSize));
}

std::int64_t HubConfig::count(const std::string& key, std::int64_t fallback) const {
  const auto valid = [](const Json& value) {
    return value.is_number_integer() && value >= 0 && value <= kMaxSize;
  };
  return checked<std::int64_t>(*this, key, fallback, valid,
                               fmt::format("a whole number from 0 to {}", kMaxSize));
}

double HubConfig::number(const std::string& key, double fallback) const {
  const auto valid = [](const Json& value) { return value.is_number() && value > 0; };
  return checked<double>(*this, key, fallback, valid, "a positive number");
}

double HubConfig::fraction(const std::string& key, double fallback) const {
  const auto valid = [](const Json& value) { return value.is_number() && value >= 0 && value < 1; };
  return checked<double>(*this, key, fallback, valid, "a number from 0 to below 1");
}

std::string HubConfig::text(const std::string& key, const std::string& fallback) const {
  return checked<std::string>(*this, key, fallback, std::mem_fn(&Json::is_string), "a string");
}

bool HubConfig::flag(const std::string& key, bool fallback) const {
  return checked<bool>(*this, key, fallback, std::mem_fn(&Json::is_boolean), "true or false");
}

std::int64_t HubConfig::label_count() const {
  if (const auto count = find("num_labels"); count && count->value().is_number_integer())
    return count->value();
  const std::optional<JsonNode> names = find("id2label");
  return names ? static_cast<std::int64_t>(names->value().size()) : 2;  // Transformers' default.
}

std::vector<std::string> HubConfig::class_names() const {
  constexpr std::int64_t kMostUnnamed = 1 << 20;
  const std::optional<JsonNode> named = find("id2label");
  if (!named) {
    if (!find("num_labels") && !architecture().ends_with("Classification")) return {};
    return placeholder_classes(std::min(label_count(), kMostUnnamed));
  }
  std::vector<std::string> names(named->members().size());
  for (std::size_t id = 0; id < names.size(); ++id) names[id] = named->at(std::to_string(id)).name();
  return names;
}

void HubConfig::require(const std::string& key, const Value& only) const {
  const std::optional<JsonNode> node = find(key);
  if (!node || node->value() == to_json(only)) return;
  throw InputError("{}: \"{}\" is {}, and dstrain has this model only with {}. Choose other weights",
                   file_.string(), key, node->value().dump(), to_json(only).dump());
}

std::string HubConfig::Draft::text(const std::optional<HubConfig>& weights) const {
  Json document = weights ? weights->document_.value() : Json::object();
  for (const std::string& key : outdated) document.erase(key);
  if (!classes.empty()) {
    for (const char* key : {"id2label", "label2id", "num_labels", "_num_labels"}) document.erase(key);
    for (std::size_t id = 0; id < classes.size(); ++id) {
      document["id2label"][std::to_string(id)] = classes[id];
      document["label2id"][classes[id]] = id;
    }
  }
  for (const auto& [key, value] : fallbacks) document.emplace(key, to_json(value));
  document["architectures"] = {architecture};
  // The weights are saved in fp32. Transformers 4 has another name for the key.
  document["dtype"] = "float32";
  if (document.contains("torch_dtype")) document["torch_dtype"] = "float32";
  for (const auto& [key, value] : values) document[key] = to_json(value);
  for (const auto& [key, list] : lists) document[key] = list;
  for (const std::string& key : nulls) document[key] = nullptr;
  for (const auto& [name, members] : objects) {
    Json& object = document[name] = Json::object();
    for (const auto& [key, value] : members) object[key] = to_json(value);
  }
  return document.dump(2) + "\n";
}

std::vector<std::string> placeholder_classes(std::int64_t count) {
  std::vector<std::string> names(std::max<std::int64_t>(count, 0));
  for (std::size_t id = 0; id < names.size(); ++id) names[id] = fmt::format("LABEL_{}", id);
  return names;
}

}  // namespace dstrain::models
