#pragma once

#include "models/hub_config.h"

#include <span>

/// What a config.json says of a head that classifies texts or their tokens. The transformer families share
/// it.
namespace dstrain::models {

// How the names of those classes end in Transformers.
inline constexpr const char* kForTextClasses = "ForSequenceClassification";
inline constexpr const char* kForTokenClasses = "ForTokenClassification";

/// For `Family::read_classes`. A head that gives a score, or several labels at once, has no classes.
std::vector<std::string> read_text_classes(const HubConfig& hub, const std::string& head);

/// Whether any of `tensors` lies in the module `name`, at the top of the model.
bool has_module(std::span<const std::string> tensors, std::string_view name);

/// The head of a decoder that has these tensors.
const char* head_of_decoder(const HubConfig& hub, std::span<const std::string> tensors);

/// Says that a text has exactly one class, which has Transformers take a softmax.
void describe_text_classes(HubConfig::Draft& draft);

}  // namespace dstrain::models
