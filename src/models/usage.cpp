#include "models/usage.h"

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

void Usage::add_to(HubConfig::Values& values) const {
  for (const auto& [key, length] : lengths) values[kPrefix + key] = length;
  if (may_abstain) values[kMayAbstain] = true;
}

}  // namespace dstrain::models
