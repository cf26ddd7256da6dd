#include "models/usage.h"

#include <nlohmann/json.hpp>

namespace dstrain::models {
namespace {

constexpr const char* kPrefix = "dstrain_";
constexpr const char* kMayAbstain = "dstrain_may_abstain";

std::map<std::string, std::int64_t> lengths_of(const config::Data& data) {
  return {{"max_length", data.max_length},
          {"doc_stride", data.doc_stride},
          {"max_query_length", data.max_query_length},
          {"max_answer_length", data.max_answer_length}};
}

}  // namespace

Usage Usage::of(const config::Config& config, bool may_abstain) {
  if (config.model.task == "classify") return {};
  if (config.model.task == "squad") return {lengths_of(config.data), may_abstain};
  return {.lengths = {{"max_length", config.data.max_length}}};
}

Usage Usage::of(const HubConfig& hub) {
  Usage usage{.may_abstain = hub.flag(kMayAbstain, false)};
  for (const auto& [key, unset] : lengths_of({})) {
    if (const std::int64_t length = hub.size(kPrefix + key, 0); length > 0) usage.lengths[key] = length;
  }
  return usage;
}

std::string with_usage(const std::string& hub_config, const Usage& usage) {
  nlohmann::json document = nlohmann::json::parse(hub_config);
  for (const auto& [key, length] : usage.lengths) document[kPrefix + key] = length;
  if (usage.may_abstain) document[kMayAbstain] = true;
  return document.dump(2) + "\n";
}

}  // namespace dstrain::models
