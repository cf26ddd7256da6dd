#pragma once

#include <string_view>

#include "models/model.h"

namespace dstrain::models {

/// Every model that a config may name, with its recipes.
config::Catalog catalog();

/// `name` must be in the catalog.
Family family_of(std::string_view name);

/// The model that runs these weights, which have these tensors, as they are. Throws InputError if there is
/// none.
Identity identify(const HubConfig& pretrained, std::span<const std::string> tensors);

// Each in its own source file.
Family bert_family();
Family gpt_family();
Family resnet_family();

}  // namespace dstrain::models
