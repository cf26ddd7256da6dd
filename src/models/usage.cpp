#include "models/usage.h"

namespace dstrain::models {
namespace {

constexpr const char* kPrefix = "dstrain_";
constexpr const char* kMayAbstain = "dstrain_may_abstain";
constexpr const char* kMaskProbability = "dstrain_mask_probability";

std::map<std::string, std::int64_t> lengths_of(const config::Data& data) {
  return {{"max_length", data.max_length},
          {"doc_stride", data.doc_stride},
          {"max_query_length", data.max_query_length},
          {"max_answer_length", data.max_answer_length}};
}

}  // namespace

Usage Usage::of(const config::Config& config, bool may_abstain) {
  if (config.model.task == "classify") return {};
  if (config.model.task == "squad") return {.lengths = lengths_of(config.data), .may_abstain = may_abstain};
  return {.lengths = {{"max_length", config.data.max_length}},
          .mask_probability = config.data.mask_probability};
}

Usage Usage::of(const HubConfig& hub) {
  Usage usage{.mask_probability = hub.number(kMaskProbability, 0),
              .may_abstain = hub.flag(kMayAbstain, false)};
  for (const auto& [key, unset] : lengths_of({})) {
    if (const std::int64_t length = hub.size(kPrefix + key, 0); length > 0) usage.lengths[key] = length;
  }
  return usage;
}

void Usage::add_to(HubConfig::Draft& draft) const {
  draft.outdated.insert(draft.outdated.end(), {kMaskProbability, kMayAbstain});
  for (const auto& [key, unset] : lengths_of({})) draft.outdated.push_back(kPrefix + key);
  for (const auto& [key, length] : lengths) draft.values[kPrefix + key] = length;
  if (mask_probability > 0) draft.values[kMaskProbability] = mask_probability;
  if (may_abstain) draft.values[kMayAbstain] = true;
}

}  // namespace dstrain::models
