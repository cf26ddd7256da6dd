#pragma once

#include "config/config.h"
#include "lora/module_names.h"
#include "models/model.h"

/// LoRA, as PEFT has it: adapters for any model that has been built, their files, and merging.
namespace dstrain::lora {

/// Gives adapters to the projections that `options` names, and moves all that does not train into
/// gather-only sets. A head that predicts no tokens trains whole, and so do the modules of `new_tensors`.
/// Throws InputError for a name that fits nothing that can train so.
void add_adapters(models::Model& model, const config::Lora& options,
                  std::span<const std::string> new_tensors = {});

/// The modules of a head that predicts no tokens. They lie outside the base, and train whole.
Modules head_modules(const models::Model& model);

/// The second name of a tensor that is also the output layer's. Empty for any other.
std::string tied_name_of(const models::Model& model, const std::string& tensor);

}  // namespace dstrain::lora
