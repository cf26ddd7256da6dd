#pragma once

#include "models/bert/model.h"
#include "models/family.h"

/// How the family's options are read from a config.json, and written to one. Reading throws InputError.
namespace dstrain::models::bert {

config::Weights::Keys read_weights(const HubConfig& hub);

Options options_of(const config::Model& config, const ModelInputs& inputs);

HubConfig::Draft hub_config_of(const Options& bert, const ModelInputs& inputs);

}  // namespace dstrain::models::bert
