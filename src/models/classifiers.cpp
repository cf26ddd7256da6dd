#include "models/classifiers.h"

#include <fmt/format.h>

#include <algorithm>

#include "models/heads.h"

namespace dstrain::models {
namespace {

constexpr const char* kProblemType = "problem_type";
constexpr const char* kOneClass = "single_label_classification";

}  // namespace

std::vector<std::string> read_text_classes(const HubConfig& hub, const std::string& head) {
  const bool is_for_texts = head == heads::kTextClass && hub.architecture().ends_with(kForTextClasses) &&
                            hub.text(kProblemType, kOneClass) == kOneClass;
  const bool is_for_tokens = head == heads::kTokenClass && hub.architecture().ends_with(kForTokenClasses);
  return (is_for_texts || is_for_tokens) && hub.label_count() > 1 ? hub.class_names()
                                                                  : std::vector<std::string>();
}

bool has_module(std::span<const std::string> tensors, std::string_view name) {
  const std::string prefix = fmt::format("{}.", name);
  return std::ranges::any_of(tensors, [&](const std::string& tensor) { return tensor.starts_with(prefix); });
}

const char* head_of_decoder(const HubConfig& hub, std::span<const std::string> tensors) {
  return hub.architecture().ends_with(kForTextClasses) || has_module(tensors, "score") ? heads::kTextClass
                                                                                       : heads::kNextToken;
}

void describe_text_classes(HubConfig::Draft& draft) { draft.values[kProblemType] = kOneClass; }

}  // namespace dstrain::models
