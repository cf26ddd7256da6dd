#pragma once

#include "models/image_input.h"
#include "models/resnet/model.h"

/// The config.json of the ImageNet ResNets, as Transformers and timm write it.
namespace dstrain::models::resnet {

/// Whether it is the config.json of Transformers' ResNet, or of any model of timm's.
bool is_published(const HubConfig& hub);

// These throw InputError, naming the key, for a variant that dstrain cannot run.
Architecture read_architecture(const HubConfig& hub);
ImageInput read_input(const HubConfig& hub);
/// Empty for weights with no head.
std::vector<std::string> read_class_names(const HubConfig& hub);

/// Transformers' config.json, wherever the weights came from.
HubConfig::Draft describe(const Architecture& architecture, const std::optional<HubConfig>& weights);

}  // namespace dstrain::models::resnet
