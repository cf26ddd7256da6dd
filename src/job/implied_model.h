#pragma once

#include "config/catalog.h"

namespace dstrain::job {

/// What a config that has no model.name means by its model.pretrained, `weights`. Refuses that key if they
/// are of a kind that no family has. Any other fault of theirs is reported when the job opens.
config::ImpliedModel implied_model(const std::string& weights, config::Values& values);

}  // namespace dstrain::job
