#include "models/hub_config.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace dstrain::models {
namespace {

using Json = nlohmann::json;

constexpr std::int64_t kMaxFileBytes = 4 << 20;
constexpr int kMaxDepth = 64;
constexpr std::int64_t kMaxSize = std::int64_t{1} << 30;

Json to_json(const HubConfig::Value& value) {
  return std::visit([](const auto& held) { return Json(held); }, value);
}

}  // namespace

HubConfig::HubConfig(fs::path file) : file_(std::move(file)), text_(read_text_file(file_, kMaxFileBytes)) {
  Json document;
  try {
    document = Json::parse(text_, [&](int depth, Json::parse_event_t /*event*/, Json& /*parsed*/) {
      if (depth > kMaxDepth)
        throw InputError("{}: the JSON is nested deeper than the limit of {} levels", file_.string(),
                         kMaxDepth);
      return true;
    });
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    throw InputError("{}: {}", file_.string(), message.substr(message.find("] ") + 2));
  }
  if (!document.is_object()) throw InputError("{}: the file must hold one JSON object", file_.string());
  for (const auto& [key, value] : document.items()) {
    if (value.is_number_integer()) values_[key] = value.get<std::int64_t>();
    if (value.is_number_float()) values_[key] = value.get<double>();
    if (value.is_string()) values_[key] = value.get<std::string>();
    if (key == "architectures" && value.is_array() && !value.empty() && value[0].is_string())
      values_[key] = value[0].get<std::string>();
    if (key == "id2label" && value.is_object()) values_[key] = static_cast<std::int64_t>(value.size());
    if (value.is_boolean()) values_[key] = value.get<bool>();
  }
}

std::int64_t HubConfig::size(const std::string& key, std::optional<std::int64_t> fallback) const {
  const auto found = values_.find(key);
  if (found == values_.end() && fallback) return *fallback;
  const std::int64_t* value = found == values_.end() ? nullptr : std::get_if<std::int64_t>(&found->second);
  if (value == nullptr || *value < 1 || *value > kMaxSize) {
    throw InputError("{}: \"{}\" must be a whole number from 1 to {}", file_.string(), key, kMaxSize);
  }
  return *value;
}

double HubConfig::number(const std::string& key, double fallback) const {
  if (!values_.contains(key)) return fallback;
  const Json value = to_json(values_.at(key));
  if (!value.is_number() || value <= 0)
    throw InputError("{}: \"{}\" must be a positive number", file_.string(), key);
  return value;
}

double HubConfig::fraction(const std::string& key, double fallback) const {
  if (!values_.contains(key)) return fallback;
  const Json value = to_json(values_.at(key));
  if (!value.is_number() || value < 0 || value >= 1)
    throw InputError("{}: \"{}\" must be a number from 0 to below 1", file_.string(), key);
  return value;
}

std::int64_t HubConfig::label_count() const {
  for (const char* key : {"num_labels", "id2label"}) {
    const auto found = values_.find(key);
    if (found != values_.end() && std::holds_alternative<std::int64_t>(found->second))
      return std::get<std::int64_t>(found->second);
  }
  return 2;  // Transformers' default.
}

std::string HubConfig::text(const std::string& key, const std::string& fallback) const {
  if (!values_.contains(key)) return fallback;
  const Json value = to_json(values_.at(key));
  if (!value.is_string()) throw InputError("{}: \"{}\" must be a string", file_.string(), key);
  return value;
}

bool HubConfig::flag(const std::string& key, bool fallback) const {
  if (!values_.contains(key)) return fallback;
  const Json value = to_json(values_.at(key));
  if (!value.is_boolean()) throw InputError("{}: \"{}\" must be true or false", file_.string(), key);
  return value;
}

void HubConfig::require(const std::string& key, const Value& only) const {
  if (!values_.contains(key) || values_.at(key) == only) return;
  throw InputError("{}: \"{}\" is {}, and dstrain has this model only with {}. Choose other weights",
                   file_.string(), key, to_json(values_.at(key)).dump(), to_json(only).dump());
}

std::string HubConfig::Draft::text(const std::optional<HubConfig>& weights) const {
  Json document = weights ? Json::parse(weights->text_) : Json::object();
  for (const std::string& key : outdated) document.erase(key);
  for (const auto& [key, value] : fallbacks) document.emplace(key, to_json(value));
  document["architectures"] = {architecture};
  // The weights are saved in fp32. Transformers 4 has another name for the key.
  document["dtype"] = "float32";
  if (document.contains("torch_dtype")) document["torch_dtype"] = "float32";
  for (const auto& [key, value] : values) document[key] = to_json(value);
  return document.dump(2) + "\n";
}

}  // namespace dstrain::models
